#!/bin/sh
# A gateway stores its sensors' alarms, and passes commands on to them. It needs an MQTT broker.
#
#   sh examples/gateway.sh [PORT]
set -eu
port=${1:-1883}

tidelog start
tidelog bridge mqtt "127.0.0.1:$port" --consumer site \
    --in 'site/+/alarm=alarms.{1}' --out 'commands=site/commands' &
bridge=$!
trap 'kill $bridge; wait; tidelog stop' EXIT

# A sensor. Its alarm is retained, so it does not matter whether the bridge has connected yet.
sensor="-h 127.0.0.1 -p $port -q 1"
mosquitto_pub $sensor -t site/boiler/alarm -m '{"celsius": 104}' --retain
tidelog read 'alarms.*' --follow --limit 1

# A valve. It has a lasting session, so the broker keeps its commands while it is away.
valve="$sensor -i valve -c -t site/commands/valve"
mosquitto_sub $valve -E
tidelog publish commands '"CLOSE"' --subject valve >/dev/null
mosquitto_sub $valve -C 1 -v
