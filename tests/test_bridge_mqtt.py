"""The bridge to MQTT, against a real Mosquitto on loopback."""

import json
import os
import signal
import subprocess
from urllib.parse import quote

import pytest

from support import noise, tidelog, wait_for
from support.nodes import link
from support.servers import Mosquitto, Nats, certificate, program
from support.services import samples, serving
from tidelog.client import Event
from tidelog.model.limits import MAX_BATCH_BYTES

ALL_IN = "--in", "site/#=in"
DROPPED = "$SYS/broker/publish/messages/dropped"
OLD = "--protocol", "3.1.1"


@pytest.fixture
def broker(server):
    return server(Mosquitto)


@pytest.fixture
def mqtt(start, broker, bridge):
    """Makes bridges between one node and `broker`."""

    def mqtt(*flags, url=broker.url, **options):
        return bridge(mqtt.node, "mqtt", url, *flags, **options)

    mqtt.node = start()
    return mqtt


def cloud_event(id, data):
    event = {"specversion": "1.0", "id": str(id), "source": "sensor", "type": "alarm", "data": data}
    return json.dumps(event)


def firsts(items):
    return list(dict.fromkeys(items))


@pytest.mark.soak
@pytest.mark.parametrize("protocol", [(), OLD], ids=["5", "3.1.1"])
def test_sensor_to_hub_and_back_while_each_part_is_killed(start, broker, bridge, device, protocol):
    gateway, hub = start("gateway"), start("hub", listen=True)
    link(gateway, hub)
    broker.start(*Mosquitto.KEEPS_ALL)
    routes = "--in", "site/+/+=up.{2}", "--out", "commands=down", *protocol
    running = bridge(gateway, "mqtt", broker.url, *routes).connect()
    sensor, sent, each = device(broker, "sensor", "down/#"), 0, 300

    def restart_broker():
        broker.kill()
        broker.start()

    def restart_bridge():
        running.kill()
        running.start()

    for restart in 2 * (restart_bridge, gateway.restart, restart_broker):
        # The bridge is held until the broker has saved them, and the kill comes as they cross.
        running.process.send_signal(signal.SIGSTOP)
        numbers = range(sent, sent := sent + each)
        for name in "ab":
            sensor.send(f"site/{name}/plain", *map(str, numbers))
        sensor.send("site/a/events", *(cloud_event(n, f"e{n}!") for n in numbers))
        wait_for(lambda last=b"e%d!" % numbers[-1]: broker.has_saved(last))
        before = gateway.count("up.plain")
        running.process.send_signal(signal.SIGCONT)
        wait_for(lambda before=before: gateway.count("up.plain") > before, 60)
        restart()
        wait_for(lambda sent=sent: gateway.count("up.events") == sent, 60)

    # What a broker has accepted and not saved dies with it, so for commands it stops in order.
    for number, restart in enumerate((restart_bridge, gateway.restart, broker.stop)):
        hub.bus.publish_many("commands", [Event(1000 * number + n) for n in range(1000)])
        wait_for(lambda least=1000 * number: len({*sensor.heard()}) > least, 60)
        restart()
    broker.start()
    wait_for(lambda: len({*sensor.heard()}) == 3000, 60)
    gateway.bus.sync()

    assert hub.data("up.events") == [f"e{n}!" for n in range(sent)]
    plain = [hub.data("up.plain", subject=f"site/{name}/plain") for name in "ab"]
    assert [firsts(own) for own in plain] == 2 * [list(range(sent))]
    assert firsts(int(payload) for _, payload in sensor.heard()) == list(range(3000))
    print(f"{sum(map(len, plain)) - 2 * sent} repeats of {2 * sent} plain messages")
    print(f"{len(sensor.received) - 3000} repeats of 3000 commands")


def test_message_is_acknowledged_only_once_the_node_has_it(start, broker, bridge, device):
    node = start(faults=True)
    running = bridge(node, "mqtt", broker.start().url, *ALL_IN).connect()
    node.faults.set("before-write.seg", "fail")
    device(broker, "sensor").send("site/a", *"123")
    running.wait_until_it_says("waiting for the node")
    running.kill()
    node.faults.clear()
    running.start()
    wait_for(lambda: node.data("in") == [1, 2, 3])


def test_broker_keeps_what_a_full_channel_cannot_take(mqtt, broker, device):
    node, sent = mqtt.node, [noise(4000, n) for n in range(40)]
    node.set_channel("in", size="20kB", until_consumer="app")
    broker.start()
    running, sensor = mqtt(*ALL_IN).connect(), device(broker, "sensor")
    for payload in sent:
        sensor.send("site/a", payload)
    wait_for(lambda: "waiting for the node" in (running.status().get("problem") or ""))
    node.set_channel("in", size="10MB", until_consumer="app")
    wait_for(lambda: node.data("in") == sent)


@pytest.mark.soak
def test_commands_leave_once_while_more_waits_than_the_bridge_holds(mqtt, broker, device):
    node = mqtt.node
    node.set_channel("in", size="20kB", until_consumer="app")
    node.bus.publish("in", noise(19_000))
    broker.start()
    running = mqtt(*ALL_IN, "--out", "commands=down").connect()
    sensor = device(broker, "sensor", "down")
    sensor.send("site/a", noise(4000))
    running.wait_until_it_says("waiting for the node")
    sensor.send("site/large", *34 * [b"\xff" * 1_000_000])
    sensor.client.publish("site/lost", "at QoS 0")
    sensor.send("site/n", *range(50))
    wait_for(lambda: (running.status()["lag"] or 0) >= 35, 60)
    node.bus.publish("commands", "ON")
    running.wait_until_it_says("dropped messages at QoS 0")
    wait_for(lambda: running.lag() == 0)
    assert "waiting for mqtt" not in running.said()

    node.set_channel("in", size="100MB", until_consumer="app")
    wait_for(lambda: len(node.data("in", subject="site/n")) >= 50, 60)
    assert node.data("in", subject="site/n") == list(range(50))
    assert (node.count("in"), sensor.heard()) == (86, [("down", b"ON")])


@pytest.mark.soak
@pytest.mark.parametrize("protocol", [(), OLD], ids=["5", "3.1.1"])
def test_payloads_and_topics_of_every_kind(mqtt, broker, device, protocol):
    node = mqtt.node
    broker.start()
    running = mqtt("--in", "site/+/#=in.{1}", *protocol).connect()
    sensor = device(broker, "sensor")
    payloads = {
        b"ON": "ON",
        b"21.5": 21.5,
        b"": "",
        b"\xff\xfe": b"\xff\xfe",
        b"NaN": "NaN",
        b'{"a": [1]}': {"a": [1]},
        b'{"specversion": 1}': {"specversion": 1},
    }
    large = noise(MAX_BATCH_BYTES + 1)
    sensor.send("site/a/x", large, b"[" * 100_000, *payloads, b"ON")
    sensor.send("site/salle à manger/température extérieure", "1")
    sensor.send("site//", "2")
    wait_for(lambda: node.count("in._"), 60)
    assert node.data("in.a")[-8:] == [*payloads.values(), "ON"]
    (event,) = node.bus.read("in.salle___manger")
    assert event.subject == "site/salle à manger/température extérieure"
    dead = next(iter(node.bus.read("dead.site")), None)
    cut = next(own for own in node.bus.read("dead.site") if "cutfrom" in own.extensions)
    assert large.startswith(cut.data) and cut.extensions["cutfrom"] == len(large)
    assert (dead.subject, dead.extensions["fromchannel"]) == ("site/a/x", "in.a")
    assert node.count("in.a") + node.count("dead.site") == 10
    wait_for(lambda: running.status()["set_aside"] == node.count("dead.site"))


def test_cloud_events_keep_their_attributes_and_bad_ones_are_set_aside(mqtt, broker, device):
    broker.start()
    node, _, sensor = mqtt.node, mqtt(*ALL_IN).connect(), device(broker, "sensor")
    given = {"specversion": "1.0", "id": "7", "source": "s", "type": "t", "unit": "\ufeffC"}
    structured = {"ContentType": "application/cloudevents+json"}
    sensor.send("site/a", "21", "21", UserProperty=[*given.items()], ContentType="text/plain")
    sensor.send("site/a", "not one", cloud_event(8, [1]), **structured)
    sensor.send("site/a", "x", UserProperty=[("specversion", "1.0"), ("Bad Name", "")])
    sensor.send("site/a", "last")
    wait_for(lambda: "last" in node.data("in"))
    binary, whole, _ = node.bus.read("in")
    assert (binary.id, binary.source, binary.type, binary.data) == ("7", "s", "t", "21")
    assert binary.extensions == {"unit": "\ufeffC"}
    assert (whole.id, whole.type, whole.data) == ("8", "alarm", [1])
    assert node.data("dead.site") == [b"not one", b"x"]


@pytest.mark.parametrize("protocol", [(), OLD], ids=["5", "3.1.1"])
def test_retained_message_comes_once_across_reconnects(mqtt, broker, device, protocol):
    broker.start(*Mosquitto.KEEPS_ALL)
    node, sensor = mqtt.node, device(broker, "sensor")
    sensor.send("site/door", "open", retain=True)
    running = mqtt(*ALL_IN, *protocol).connect()
    wait_for(lambda: node.data("in"))
    running.stop()
    running.connect().stop()
    broker.stop()
    broker.start()
    running.connect()
    sensor.send("site/door", "shut", retain=True)
    wait_for(lambda: "shut" in node.data("in"))
    assert node.data("in") == ["open", "shut"]


def test_overlapping_filters_give_each_channel_one_copy(mqtt, broker, device):
    broker.start()
    mqtt("--in", "site/+/alarm=alarms", "--in", "site/a/#=a", "--in", "site/a/+=a").connect()
    sensor = device(broker, "sensor")
    for number, topic in enumerate(("site/a/alarm", "site/b/other", "site/b/alarm", "site/a/x")):
        sensor.send(topic, number)
    wait_for(lambda: 3 in mqtt.node.data("a") and 2 in mqtt.node.data("alarms"))
    assert (mqtt.node.data("a"), mqtt.node.data("alarms")) == ([0, 3], [0, 2])


def test_event_leaves_as_its_data_with_attributes_as_properties(mqtt, broker, device):
    node, listener = mqtt.node, device(broker.start(), "listener", "#")
    subjects = {
        None: "down",
        "pompe à eau/2": "down/pompe à eau/2",
        "#": "down/%23",
        "a/+/b": "down/a/%2B/b",
        "nul\0 and\n": "down/nul%00 and%0A",
        "/" * 300: "down" + "/" * 199 + "%2F" * 102,
    }
    for subject in subjects:
        node.bus.publish("commands", "ON", subject=subject)
    receipt = node.bus.publish("commands", {"n": 1}, type="set", extensions={"tries": 2})
    node.bus.publish("commands", b"\xff")
    running = mqtt("--out", "comm*=down").connect()
    wait_for(lambda: len(listener.received) == 8 and running.lag() == 0)
    assert listener.heard() == [
        *((topic, b"ON") for topic in subjects.values()),
        ("down", b'{"n":1}'),
        ("down", b"\xff"),
    ]
    message = listener.received[-2]
    assert (message.qos, message.properties.ContentType) == (1, "application/json")
    expected = {"specversion": "1.0", "id": receipt.id, "type": "set", "tries": "2"}
    assert expected.items() <= dict(message.properties.UserProperty).items()


def test_expired_event_is_not_sent_and_the_broker_learns_when_others_expire(mqtt, broker, device):
    node, listener = mqtt.node, device(broker.start(), "listener", "#")
    node.bus.publish("commands", "late", ttl=0)
    node.bus.publish("commands", "in time", ttl="1h", source="my app")
    mqtt("--out", "commands=down").connect()
    (message,) = wait_for(lambda: listener.received)
    assert message.payload == b"in time" and 3000 < message.properties.MessageExpiryInterval <= 3600
    assert dict(message.properties.UserProperty)["source"] == "my%20app"
    assert wait_for(lambda: node.data("dead.site")) == ["late"]


def test_nothing_echoes_or_loops_where_routes_overlap(mqtt, broker, device):
    broker.start(*Mosquitto.KEEPS_ALL)
    node, sensor = mqtt.node, device(broker, "sensor", "site/#")
    running = mqtt(*ALL_IN, "--out", "*=site").connect()
    for round in ("1", "2"):
        sensor.send("site/a", f"up{round}")
        wait_for(lambda last=f"up{round}": last in node.data())
        node.bus.publish("in", f"down{round}")
        wait_for(lambda last=f"down{round}": ("site", last.encode()) in sensor.heard())
        wait_for(lambda: running.lag() == 0)
        sensor.send("site/a", f"end{round}")
        wait_for(lambda last=f"end{round}": last in node.data())
        running.stop()
        broker.stop()
        broker.start()
        running.connect()
    expected = [f"{word}{round}" for round in "12" for word in ("up", "down", "end")]
    assert node.data() == expected
    assert [own for own in sensor.heard() if own[0] != "site/a"] == [
        ("site", b"down1"),
        ("site", b"down2"),
    ]
    running.stop()
    assert "Use topics apart" in mqtt(*ALL_IN, "--out", "*=site", *OLD).refusal()


def test_refused_event_is_not_committed_and_one_too_large_is_set_aside(mqtt, broker, device):
    node, rules = mqtt.node, broker.folder / "acl"
    rules.write_text("topic read #\n")
    broker.start(f"acl_file {rules}", "max_packet_size 2000")
    listener = device(broker, "listener", "#")
    for data in ("first", "x" * 5000, "last"):
        node.bus.publish("commands", data)
    running = mqtt("--out", "commands=down").connect()
    wait_for(lambda: "not authorized" in (running.status().get("problem") or ""))
    wait_for(lambda: running.status()["lag"] == 3)
    assert "bridge site: the broker refuses" in tidelog("status", "--dir", node.dir).stdout
    with serving(node) as web:
        found = samples(web)
    names = "connected", "lag", "problem"
    assert [found[f"tidelog_bridge_{name}", "site"] for name in names] == [1, 3, 1]

    rules.write_text("topic readwrite #\n")
    broker.process.send_signal(signal.SIGHUP)
    wait_for(lambda: len(listener.received) == 2 and running.lag() == 0)
    assert listener.heard() == [("down", b"first"), ("down", b"last")]
    assert node.data("dead.site") == ["x" * 5000]
    wait_for(lambda: (running.status()["problem"], running.status()["sent"]) == (None, 2))
    running.kill()
    assert running.status() == {}


def test_event_over_the_message_size_limit_is_set_aside(mqtt, broker, device):
    listener = device(broker.start("message_size_limit 1000"), "listener", "#")
    for data in ("x" * 2000, "last"):
        mqtt.node.bus.publish("commands", data)
    mqtt("--out", "commands=down").start().wait_until_it_says("packet too large")
    wait_for(lambda: listener.heard() == [("down", b"last")])
    assert mqtt.node.data("dead.site") == ["x" * 2000]


def test_property_out_of_range_blocks_nothing(mqtt, broker, device):
    broker.start()
    mqtt(*ALL_IN).connect()
    device(broker, "sensor").send("site/a", 1, 2, PayloadFormatIndicator=2)
    wait_for(lambda: mqtt.node.data("in") == [1, 2])


def test_drops_are_reported_though_their_count_is_also_stored(mqtt, broker, device):
    broker.start("max_queued_messages 10")
    running = mqtt("--in", f"{DROPPED}=drops").connect()
    wait_for(lambda: mqtt.node.data("drops"))
    device(broker, "absent", "site/#").close()
    device(broker, "sensor").send("site/a", *range(50))
    running.wait_until_it_says("the broker dropped")


def test_lost_session_and_drops_by_the_broker_are_reported(mqtt, broker, device):
    node = mqtt.node
    broker.start("max_queued_messages 10")
    running = mqtt(*ALL_IN).connect()
    record = node.dir / "bridges" / "site.json"
    wait_for(lambda: json.loads(record.read_text())["dropped"] == 0)
    running.stop()
    sensor = device(broker, "sensor", DROPPED)
    sensor.send("site/a", *range(50))
    wait_for(lambda: (DROPPED, b"40") in sensor.heard())
    running.start().wait_until_it_says("the broker dropped 40 messages")
    wait_for(lambda: node.data("in") == list(range(10)))
    broker.kill()
    broker.start()
    running.wait_until_it_says("lost the bridge's session")
    wait_for(lambda: "lost the bridge's session" in (running.status()["problem"] or ""))
    assert running.status()["losses"] == len(node.audit("bridge_loss")) == 2


def test_events_that_retention_took_are_reported_and_the_rest_are_sent(mqtt, broker, device):
    node, listener = mqtt.node, device(broker.start(), "listener", "#")
    running = mqtt("--out", "commands=down").connect()
    running.stop()
    node.set_channel("commands", size="10kB")
    for number in range(20):
        node.bus.publish("commands", noise(4000, number))
    wait_for(lambda: len(node.data("commands")) < 20)
    running.start().wait_until_it_says("retention removed events")
    wait_for(lambda: ("down", noise(4000, 19)) in listener.heard())


def test_second_bridge_of_a_name_stands_by_and_other_nodes_have_their_own_session(
    mqtt, broker, device, start, bridge
):
    broker.start()
    first, other = mqtt(*ALL_IN).connect(), start("other")
    second = mqtt(*ALL_IN).start()
    second.wait_until_it_says("standing by")
    bridge(other, "mqtt", broker.url, *ALL_IN).connect()
    first.kill()
    device(broker, "sensor").send("site/a", 1)
    wait_for(lambda: mqtt.node.data() == other.data() == [1])


def test_broker_without_mqtt_5_is_spoken_to_in_3_1_1(start, server, bridge, port):
    node, listen = start(), f"127.0.0.1:{port()}"
    config = f"server_name: old\njetstream {{ store_dir: $STORE }}\nmqtt {{ listen: {listen} }}"
    server(Nats).start_with(config)
    receiver = bridge(node, "mqtt", listen, *ALL_IN, name="up").connect()
    assert "lacks MQTT 5" in receiver.said()
    node.bus.publish("commands", "ON", subject="valve")
    bridge(node, "mqtt", listen, "--out", "commands=site").start()
    assert wait_for(lambda: node.data("in", subject="site/valve")) == ["ON"]
    assert (
        "--protocol"
        in bridge(node, "mqtt", listen, *ALL_IN, "--protocol", "5", name="new").refusal()
    )


def test_passwords_and_tls(mqtt, broker, tmp_path):
    (cert, key), secret, users = certificate(tmp_path), "p/w#1@é%41", tmp_path / "users"
    subprocess.run([program("mosquitto_passwd"), "-c", "-b", users, "u", secret], check=True)
    tls = f"cafile {cert}", f"certfile {cert}", f"keyfile {key}", "require_certificate true"
    broker.start(*tls, f"password_file {users}")
    flags, place = (*ALL_IN, "--tls-ca", cert), f"127.0.0.1:{broker.port}"
    proven = *flags, "--tls-cert", cert, "--tls-key", key
    assert "TLS" in mqtt(*ALL_IN, url=f"mqtts://{place}").refusal()
    unproven = mqtt(*flags, url=f"mqtts://{place}").start()
    unproven.wait_until_it_says("certificate")
    unproven.kill()
    error = mqtt(*proven, url=f"mqtts://u:mistaken@{place}").refusal()
    assert error.startswith("forbidden") and "mistaken" not in error

    assert "not UTF-8" in mqtt(*proven, url=f"mqtts://u:\udcff@{place}").refusal()

    (file := tmp_path / "password").write_text(f"\ufeff{secret} \r\n\r\n")
    variable = os.environ | {"TIDELOG_BRIDGE_PASSWORD": secret}
    for running in (
        mqtt(*proven, url=f"mqtts://u:{secret}@{place}"),
        mqtt(*proven, url=f"mqtts://u:{quote(secret, safe='')}@{place}"),
        mqtt(*proven, "--password-file", file, url=f"mqtts://u@{place}"),
        mqtt(*proven, url=f"mqtts://u@{place}", env=variable),
    ):
        running.connect().stop()
        assert "p/w" not in running.said()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "nothing to do"),
        (("--in", "site/#"), "does not start with a filter"),
        (("--in", "site/#/a=c"), "does not start with a filter"),
        (("--in", "site/+=c.{2}"), "no wildcard for {2}"),
        (("--in", "site/+=a b"), "not a channel name"),
        (("--out", "c=site/#"), "does not end with a topic"),
        (("--out", "c"), "does not end with a topic"),
        (("--out", "a b=site"), "not a channel name or pattern"),
        (("--out", "c=\udcff"), "not UTF-8"),
        ((*ALL_IN, "--client-id", "\udcff"), "not UTF-8"),
        ((*ALL_IN, "--password-file", "absent"), "cannot read"),
        ((*ALL_IN, "--password-file", os.devnull), "must hold one line"),
        ((*ALL_IN, "--tls-ca", "absent"), "TLS file"),
    ],
)
def test_bad_flags_are_refused_with_their_cause(shared, broker, bridge, flags, cause):
    assert cause in bridge(shared, "mqtt", broker.url, *flags).refusal()
