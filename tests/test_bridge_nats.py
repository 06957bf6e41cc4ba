"""The bridge to JetStream, against real servers on loopback."""

import json
from collections import Counter
from urllib.parse import quote

import pytest

from support import tidelog, wait_for
from support.nodes import link
from support.servers import Nats, certificate, start_cluster
from tidelog.client import Event

ALL_OUT = "--channel", "*"


@pytest.fixture
def hq(server):
    return server(Nats)


@pytest.fixture
def nats(start, hq, bridge):
    """Makes bridges between one node and `hq`."""

    def nats(*flags, url=hq.url, **options):
        return bridge(nats.node, "nats", url, *flags, **options)

    nats.node = start()
    return nats


def data_in(server):
    return [event["data"] for _, event in server.messages()]


@pytest.mark.soak
def test_every_event_arrives_once_in_order_though_bridge_and_server_are_killed(nats, hq):
    node = nats.node
    hq.start().add_stream()
    hq.kill()
    ids = [receipt.id for receipt in node.fill("a.b", 12_000, subject="s") + node.fill("c..", 1)]

    running = nats(*ALL_OUT).start()
    running.wait_until_it_says("waiting for nats://127.0.0.1")
    assert running.lag() == len(ids)
    hq.start()
    wait_for(lambda: hq.count() > 1200)
    running.kill()
    enough = min(hq.count() + 1200, len(ids))
    running.start()
    wait_for(lambda: hq.count() >= enough)
    hq.kill()
    node.restart()
    hq.start()
    wait_for(lambda: running.lag() == 0, timeout=60)
    running.stop()

    messages = hq.messages()
    assert [event["id"] for _, event in messages] == ids
    assert (messages[0][0], messages[-1][0]) == ("tidelog.a.b", "tidelog.c._._")
    assert {"specversion": "1.0", "subject": "s", "data": 0}.items() <= messages[0][1].items()


@pytest.mark.soak
def test_missing_stream_and_oversized_event_are_named_and_nothing_is_skipped(nats, hq):
    node = nats.node
    hq.start()
    receipts = [node.bus.publish("c", data) for data in ("small", "x" * 5000, "after")]
    running = nats(*ALL_OUT, "--prefix", "edge")
    error = running.last_words()
    assert "no JetStream stream" in error and "edge.c" in error

    hq.add_stream("edge.>", max_msg_size=2000)
    error = running.last_words()
    assert error.startswith(f"too_large: event {receipts[1].id} on c")
    assert (hq.count(), running.lag()) == (1, 2)

    tidelog(*error.partition("tidelog ")[2].split(), "--dir", node.dir)
    running.start()
    wait_for(lambda: running.lag() == 0)
    assert data_in(hq) == ["small", "after"]


def test_nothing_overtakes_an_event_that_a_full_stream_refused(nats, hq):
    sent = ["first", "x" * 3000, "small"]
    hq.start().add_stream(max_bytes=2000, discard="new")
    for data in sent:
        nats.node.bus.publish("c", data)
    running = nats(*ALL_OUT).start()
    running.wait_until_it_says("maximum bytes")
    wait_for(lambda: running.lag() == 2)
    assert hq.count() == 1
    hq.use(lambda stream: stream.update_stream(name="all", subjects=["tidelog.>"]))
    wait_for(lambda: running.lag() == 0)
    assert data_in(hq) == sent
    assert running.said().count("connected to") == 1


def test_bridge_may_start_before_the_node(nats, hq):
    nats.node.bus.publish("c", 1)
    nats.node.kill()
    hq.start().add_stream()
    running = nats(*ALL_OUT).start()
    assert wait_for(running.said).startswith("waiting for the node")
    nats.node.start()
    wait_for(lambda: hq.count() == 1)


def test_password_and_tls(nats, hq, tmp_path):
    cert, key = certificate(tmp_path)
    nats.node.bus.publish("c", 1)
    hq.start().add_stream()
    assert "TLS" in nats(*ALL_OUT, "--tls-ca", cert).refusal()
    hq.kill()
    verifying = "--tlsverify", "--tlscert", cert, "--tlskey", key, "--tlscacert", cert
    hq.start("--user", "u", "--pass", "sesame", *verifying)
    tls = *ALL_OUT, "--tls-ca", cert, "--tls-cert", cert, "--tls-key", key

    def url(password):
        return f"tls://u:{password}@127.0.0.1:{hq.port}"

    assert "TLS" in nats(*ALL_OUT, url=url("sesame")).refusal()
    error = nats(*tls, url=url("mistaken")).refusal()
    assert error.startswith("forbidden") and "mistaken" not in error
    running = nats(*tls, url=url("sesame")).start()
    wait_for(lambda: running.lag() == 0)


@pytest.mark.parametrize("password", ["p/w#1", "a,b@c:d?", "50%25"])
def test_any_password_can_be_given_raw_or_encoded(nats, hq, password):
    hq.start("--user", "u", "--pass", password)
    for written in (password, quote(password, safe="")):
        nats(*ALL_OUT, url=f"nats://u:{written}@127.0.0.1:{hq.port}").connect().stop()


def test_one_channel_arrives_under_two_prefixes_in_one_stream(nats, hq):
    hq.start().use(lambda stream: stream.add_stream(name="all", subjects=["a.>", "b.>"]))
    nats.node.bus.publish("c", 1)
    for prefix in "ab":
        nats(*ALL_OUT, "--prefix", prefix, name=prefix).start()
    wait_for(lambda: hq.count() == 2)
    assert {subject for subject, _ in hq.messages()} == {"a.c", "b.c"}


def test_stream_that_never_acknowledges_is_refused(nats, hq):
    hq.start().add_stream(no_ack=True)
    nats.node.bus.publish("c", 1)
    assert "has no_ack" in nats(*ALL_OUT).last_words()
    assert hq.count() == 0


def test_leaf_node_reaches_the_streams_of_another_domain(nats, hq, server, port):
    leaves, leaf = port(), server(Nats, "leaf")
    hq.start_with(
        f"jetstream {{ store_dir: $STORE, domain: hq }}\nleafnodes {{ listen: 127.0.0.1:{leaves} }}"
    )
    leaf.start_with(
        "jetstream { store_dir: $STORE, domain: edge }\n"
        f'leafnodes {{ remotes: [{{ url: "nats://127.0.0.1:{leaves}" }}] }}'
    )
    hq.add_stream()
    hq.add_stream("cmd.>", "commands")
    leaf.insist(lambda stream: stream.stream_info("all"), domain="hq")
    nats.node.bus.publish("c", 1)
    hq.publish("cmd.a", b"2")
    assert "--domain" in nats("--channel", "c", url=leaf.url).last_words()
    nats("--channel", "c", "--in", "cmd.>=down", "--domain", "hq", url=leaf.url).start()
    wait_for(lambda: hq.count() == 1 and nats.node.data("down") == [2])


@pytest.mark.parametrize("prefix", ["tidelog", "edge"])
def test_upgrade_in_mid_stream_repeats_nothing(nats, hq, release1, prefix):
    hq.start().add_stream(f"{prefix}.>")
    nats.node.fill("c", 6000)
    flags = *ALL_OUT, "--prefix", prefix
    old = nats(*flags, program=release1.bin / "tidelog").start()
    wait_for(lambda: hq.count() > 700)
    old.kill()
    new = nats(*flags).start()
    wait_for(lambda: new.lag() == 0)
    arrived = data_in(hq)
    assert list(dict.fromkeys(arrived)) == list(range(6000))
    assert len(arrived) - 6000 <= (0 if prefix == "tidelog" else 500)


@pytest.mark.soak
def test_messages_come_in_once_and_in_order_though_each_part_is_killed(nats, hq):
    node = nats.node
    hq.start().add_stream("cmd.>")
    hq.publish("cmd.gw7.valve", *(b"%d" % n for n in range(4000)))
    running = nats("--in", "cmd.*.>=commands.{1}").start()
    for kill, again in (running.kill, running.start), (node.kill, node.start), (hq.kill, hq.start):
        before = node.count("commands.gw7")
        wait_for(lambda before=before: node.count("commands.gw7") > min(before, 3999), 60)
        kill()
        again()
    wait_for(lambda: node.count("commands.gw7") >= 4000, 60)
    hq.publish("cmd.gw7.valve", b"4000")
    wait_for(lambda: 4000 in node.data(), 60)
    assert node.data("commands.gw7", subject="cmd.gw7.valve") == list(range(4001))


def test_redelivery_is_a_duplicate_and_a_recreated_stream_is_not(nats, hq):
    node = nats.node
    hq.start().add_stream("cmd.>")
    hq.publish("cmd.a", b"ON")
    nats("--in", "cmd.>=down").start()
    wait_for(node.data)

    async def forget(stream):
        (consumer,) = await stream.consumers_info("all")
        await stream.delete_consumer("all", consumer.name)

    hq.use(forget)
    hq.publish("cmd.a", b"OFF")
    wait_for(lambda: "OFF" in node.data(), 60)
    hq.use(lambda stream: stream.delete_stream("all"))
    hq.add_stream("cmd.>")
    hq.publish("cmd.a", b"ON")
    wait_for(lambda: len(node.data()) > 2, 60)
    assert node.data() == ["ON", "OFF", "ON"]


def test_no_subject_or_header_blocks_the_rest(nats, hq):
    hq.start().add_stream("cmd.>")
    hq.publish("cmd.a", b"1", b"", headers={"Status": "408"})
    hq.publish_raw(b"cmd.\xff", b"NATS/1.0\r\n\r\n", b"2")
    hq.publish_raw(b"cmd.a", b"junk", b"3")
    hq.publish_raw(b"cmd.a", b"NATS/1.0 \xff\r\n\r\n", b"4")
    nats("--in", "cmd.>=down").start()
    wait_for(lambda: nats.node.data("down") == [1, "", 2, 3, 4])


@pytest.mark.soak
def test_backlog_larger_than_the_server_buffers_for_a_client_comes_in(nats, hq):
    hq.start_with("jetstream { store_dir: $STORE }\nmax_pending: 36MB")
    hq.add_stream("cmd.>", storage="memory")
    hq.publish("cmd.a", *70 * [b"\xff" * 1_000_000])
    nats("--in", "cmd.>=down").start()
    wait_for(lambda: nats.node.count("down") == 70, 90)
    assert "MaxPending" not in hq.log.read_text()


def test_pulls_keep_to_the_limit_of_the_server(nats, hq):
    hq.start_with("jetstream { store_dir: $STORE, limits { max_request_batch: 5 } }")
    hq.add_stream("cmd.>")
    hq.publish("cmd.a", *(b"%d" % n for n in range(100)))
    nats("--in", "cmd.>=down").start()
    wait_for(lambda: nats.node.data("down") == list(range(100)))


def test_cloud_events_keep_their_ids_and_nothing_turns_back(nats, hq):
    node = nats.node
    hq.start().add_stream()
    event = {"specversion": "1.0", "id": "1", "source": "erp", "type": "order"}
    hq.publish("tidelog.c", json.dumps(event | {"data": "whole"}).encode())
    headers = {f"ce-{name}": value for name, value in (event | {"id": "2"}).items()}
    hq.publish("tidelog.c", b"binary", headers=headers)
    hq.publish("tidelog.c", b"x", headers={"ce-specversion": "1.0"})
    running = nats(*ALL_OUT, "--in", "tidelog.>={1}").start()
    wait_for(lambda: node.count("c") == 2)
    node.bus.publish("c", "ours")
    wait_for(lambda: hq.count() == 4)
    hq.publish("tidelog.c", b"last")
    wait_for(lambda: "last" in node.data("c") and running.lag() == 0)
    assert node.data("c") == ["whole", "binary", "ours", "last"]
    assert (node.ids("c")[:2], node.data("dead.site"), hq.count()) == (["1", "2"], [b"x"], 5)


@pytest.mark.soak
@pytest.mark.alone
def test_two_hubs_behind_a_cluster_that_loses_servers_and_its_quorum(start, server, bridge, port):
    cluster = [server(Nats, f"s{n}") for n in range(3)]
    start_cluster(cluster, [port() for _ in cluster])
    first, second, third = cluster
    first.add_stream(num_replicas=3, duplicate_window=3600)
    first.add_stream("cmd.>", "commands", num_replicas=3, duplicate_window=3600)
    gateways, bridges = [], []
    # One bridge is given a single server, and must learn of the others.
    for region, url in ("north", first.url), ("south", ",".join(own.url for own in cluster)):
        hub = start(region, listen=True)
        for name in (f"{region}1", f"{region}2"):
            gateways.append(start(name))
            link(gateways[-1], hub, send=f"readings.{name}", receive=f"commands.{name}")
        routes = "--channel", "readings.*", "--in", f"cmd.{region}.*=commands.{{1}}"
        bridges.append(bridge(hub, "nats", url, *routes).connect())
    rounds = 0

    def read():
        for gateway in gateways:
            events = [Event(500 * rounds + n) for n in range(500)]
            gateway.bus.publish_many(f"readings.{gateway.name}", events)

    def command_and_wait(via):
        nonlocal rounds
        for name in (gateway.name for gateway in gateways):
            message = f"cmd.{name[:-1]}.{name}", b"%d" % rounds
            once = {"Nats-Msg-Id": f"{name} {rounds}"}
            via.insist(lambda stream, own=message, id=once: stream.publish(*own, headers=id))
        rounds += 1
        wait_for(lambda: via.count() >= 2000 * rounds, 120)
        wait_for(lambda: all(len(own.data("commands.*")) >= rounds for own in gateways), 120)

    read()
    command_and_wait(third)
    read()
    first.kill()
    command_and_wait(third)
    read()
    second.kill()
    gateways[0].bus.publish("readings.north1", "without a quorum")
    gateways[2].bus.publish("readings.south1", "without a quorum")
    for own in bridges:  # Each tries the dead servers too, in its own time.
        wait_for(lambda own=own: "quorum" in (own.status()["problem"] or ""), 120)
    first.start_with()
    second.start_with()
    command_and_wait(third)
    wait_for(lambda: all(own.lag() == 0 for own in bridges), 120)

    arrived = third.messages()
    assert max(Counter((subject, event["id"]) for subject, event in arrived).values()) == 1
    for gateway in gateways:
        channel = f"readings.{gateway.name}"
        own = [event["data"] for subject, event in arrived if subject == f"tidelog.{channel}"]
        assert own == gateway.data(channel)
        assert gateway.data("commands.*") == [0, 1, 2]
