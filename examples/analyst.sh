#!/bin/sh
# Loads an export, and asks jq about one customer. Running it again adds nothing twice.
#
#     sh examples/analyst.sh
set -eu

tidelog start
trap 'tidelog stop' EXIT

tidelog publish orders --file "$(dirname "$0")/orders.csv" --subject-field customer --time-field placed
tidelog read orders --subject alice --data | jq --slurp 'map(.total | tonumber) | add'
