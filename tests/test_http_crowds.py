"""`tidelog http` among more clients than it can serve, and clients that stall."""

import asyncio
import json
import resource
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse

import psutil
import pytest

from support import wait_for
from support.services import Service, next_block
from tidelog.client import Event
from tidelog.client.protocol import Conversation
from tidelog.model.cursor import OLDEST
from tidelog.model.filter import Filter
from tidelog.model.limits import MIB
from tidelog.tools.http.feed import Pages
from tidelog.transport.messages.client import Locate, Located, Poll
from tidelog.transport.sockets.descriptors import raise_limit

STREAM = "Accept: text/event-stream\r\n"
BATCH = {"Content-Type": "application/cloudevents-batch+json"}
SERVE = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, {descriptors})
from tidelog.tools.http.limits import Limits
from tidelog.tools.http.server import serve
from tidelog.transport.directory.layout import NodeDirectory
serve(NodeDirectory(sys.argv[1]), "127.0.0.1:0", None, {limits})
"""


class Crowded(Service):
    def __init__(self, process, sockets):
        super().__init__(int(process.stderr.readline().rpartition(":")[2]))
        self.process, self._sockets = psutil.Process(process.pid), sockets

    def dial(self, sent=b""):
        client = self._sockets.enter_context(socket.create_connection(("127.0.0.1", self.port), 30))
        client.sendall(sent)
        return client

    def begin(self, request, headers=""):
        return self.dial(f"{request} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode())

    def reply(self, client):
        reply = self._sockets.enter_context(HTTPResponse(client))
        reply.begin()
        return reply

    @contextmanager
    def in_steady_use(self, most_growth=400 * MIB):
        """Meanwhile, every publish and health check must succeed, and memory stay in bounds."""
        stop, statuses, sizes = threading.Event(), set(), []

        def use():
            statuses.add((self.post("/channels/steady", "1")[0], self.get("/healthz")[0]))
            sizes.append(self.process.memory_info().rss)

        def keep_using():
            while not stop.wait(0.02):
                use()

        use()
        with ThreadPoolExecutor(1) as pool:
            user = pool.submit(keep_using)
            try:
                yield
            finally:
                stop.set()
            user.result()
        use()
        assert statuses == {(201, 200)}
        assert max(sizes) - sizes[0] < most_growth


@contextmanager
def crowded(node, descriptors=(1024, 1024), limits=None):
    """The service is stopped with the crowd still there. It must end cleanly, with an empty log."""
    if raise_limit() < 4096:
        pytest.skip("needs 4,096 descriptors")
    command = sys.executable, "-c", SERVE.format(descriptors=descriptors, limits=limits), node.dir
    with (
        ExitStack() as sockets,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            yield Crowded(process, sockets)
        finally:
            process.terminate()
            log = process.stderr.read()
        assert (log, process.wait()) == ("", 0)


def next_data(stream):
    line = next(line for line in stream if line.startswith(b"data: "))
    return json.loads(line.removeprefix(b"data: "))["data"]


def refusal(reply):
    error = json.load(reply)
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert (error["code"], error["retryable"]) == ("node_unavailable", True)
    return error["message"]


def stream_refusal(reply):
    """Any other status would keep a browser from trying again."""
    assert (reply.status, "id" in next_block(reply)) == (200, True)
    block = next_block(reply)
    assert (block["event"], block["retry"], reply.read()) == ("error", "1000", b"")
    error = json.loads(block["data"])
    assert (error["code"], error["retryable"]) == ("node_unavailable", True)
    return error["message"]


def is_cut(client):
    with suppress(ConnectionError):
        while client.recv(MIB):
            pass
    return True


@pytest.mark.soak
@pytest.mark.parametrize(("hard_limit", "served"), [(1024, 716), (4096, 2000)])
def test_2000_streams_are_served_or_refused_by_name(shared, channel, hard_limit, served):
    with crowded(shared, (1024, hard_limit)) as web, web.in_steady_use():
        streams = {}
        for first in range(0, 2000, 100):
            subjects = range(first, first + 100)
            clients = [web.begin(f"GET /channels/{channel}?subject={n}", STREAM) for n in subjects]
            for subject, reply in zip(subjects, map(web.reply, clients)):
                if "Retry-After" in reply.headers:
                    assert "has 716 streams and waiting reads" in stream_refusal(reply)
                else:
                    streams[subject] = reply
        assert len(streams) == served
        shared.bus.publish_many(channel, [Event(n, subject=str(n)) for n in streams])
        assert list(map(next_data, streams.values())) == list(streams)


def test_waiting_read_counts_as_a_stream_until_its_client_leaves(shared, channel):
    path = f"/channels/{channel}?timeout="
    with crowded(shared, limits="Limits(connections=10)") as web:
        clients = [web.begin(f"GET {path}60") for _ in range(9)]
        (refused,), _, _ = select.select(clients, [], [], 30)
        assert "has 8 streams and waiting reads" in refusal(web.reply(refused))
        assert web.get(f"{path}0")[0] == 200
        next(client for client in clients if client is not refused).close()
        wait_for(lambda: web.get(f"{path}0.001")[0] == 200)


def test_streams_are_woken_by_their_events_also_after_the_broker_restarts(start):
    node = start()
    # A keep-alive reads too, and would hide a stream that was never woken.
    with crowded(node, limits="Limits(connections=100, keep_alive_s=600)") as web:
        paths = "c", "c?subject=s", "c*", "*?subject=s"
        streams = [web.reply(web.begin(f"GET /channels/{path}", STREAM)) for path in paths]
        for number in range(4):
            if number == 2:
                node.wait_until_replaced("broker", node.kill_actor("broker"))
            node.bus.publish("c", number, subject="s")
            assert list(map(next_data, streams)) == [number] * 4


@pytest.mark.sampled
@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET /healthz HTTP/1.1\r\nHo",
        b"POST /channels/c HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n1",
    ],
    ids=["nothing", "half a head", "half a body"],
)
def test_connections_that_stall_give_way_to_those_that_do_not(shared, sent):
    with crowded(shared) as web, web.in_steady_use():
        clients = [web.dial(sent) for _ in range(1100)]
        assert is_cut(clients[0])
        assert web.process.num_fds() < 1024


def test_requests_that_are_not_http_leave_nothing_in_the_log(shared):
    with crowded(shared) as web:
        assert web.reply(web.dial(b"\x16\x03\x01\r\n\r\n")).status == 400
        upgrade = "Connection: upgrade\r\nUpgrade: h2c\r\n"
        assert web.reply(web.begin("GET /healthz", upgrade)).status == 200


def test_service_outlasts_running_out_of_descriptors(shared):
    with crowded(shared, (128, 128), "Limits(connections=1000)") as web:
        assert web.get("/")[0] == 200
        clients = [web.dial() for _ in range(200)]
        assert is_cut(clients[0])
        for client in clients:
            client.close()
        wait_for(lambda: web.get("/healthz")[0] == 200)


def test_client_that_stalls_is_cut_in_time_though_nobody_waits(shared, channel):
    shared.bus.publish_many(channel, [Event("x" * 500_000)] * 20)
    with crowded(shared, limits="Limits(connections=100, patience_s=0.5)") as web:
        quiet = web.reply(web.begin(f"GET /channels/{channel}?last=0", STREAM))
        deaf = web.begin(f"GET /channels/{channel}", STREAM)
        silent, upload = web.dial(), web.begin("POST /channels/c", "Content-Length: 9\r\n")
        assert "came too slowly" in refusal(web.reply(upload))
        assert is_cut(silent)
        port = deaf.getsockname()[1]
        wait_for(lambda: all(port not in c.raddr for c in web.process.net_connections("tcp")))
        shared.bus.publish(channel, "a stream that waits for events has not stalled")
        assert "not stalled" in next_data(quiet)


@pytest.mark.soak
def test_40_stalled_uploads_are_refused_and_hold_no_more_than_their_room(shared, channel):
    def upload(_):
        client = web.begin(f"POST /channels/{channel}", f"Content-Length: {16 * MIB}\r\n")
        with suppress(ConnectionError):
            client.sendall(body)
        return client

    body = bytes(16 * MIB - 1)
    with crowded(shared) as web, web.in_steady_use(256 * MIB), ThreadPoolExecutor(40) as pool:
        clients = list(pool.map(upload, range(40)))
        assert "came too slowly" in refusal(web.reply(clients[0]))
        assert web.post(f"/channels/{channel}", b"\xff" * MIB)[0] == 201
    assert shared.data(channel) == [b"\xff" * MIB]


def test_upload_that_gets_no_room_is_refused_by_name(shared, channel):
    limits = "Limits(connections=100, upload_bytes=1 << 20, crowded_patience_s=60, turn_s=2)"
    with crowded(shared, limits=limits) as web:
        asking = f"Content-Length: {MIB}\r\nExpect: 100-continue\r\n"
        holder = web.begin(f"POST /channels/{channel}", asking)
        assert holder.recv(100).startswith(b"HTTP/1.1 100")
        with web.open("POST", f"/channels/{channel}", iter([bytes(MIB // 2)])) as reply:
            assert "at most 1 MiB of uploads" in refusal(reply)
        assert web.post(f"/channels/{channel}", "1")[0] == 201
        holder.close()


def test_body_of_unknown_length_is_read_whole_up_to_the_limit(shared, channel):
    with crowded(shared) as web:
        path, kind = f"/channels/{channel}", {"Content-Type": "image/png"}
        assert web.post(path, iter([b"ab" * 5000] * 50), kind)[0] == 201
        assert web.post(path, iter([bytes(MIB)] * 16 + [b"1"]), kind)[1]["code"] == "too_large"
    assert shared.data(channel) == [b"ab" * 250_000]


@pytest.mark.soak
def test_streams_that_are_never_read_hold_no_more_than_their_room(shared, channel):
    shared.bus.publish_many(channel, [Event("x" * 100_000)] * 40)
    with crowded(shared) as web, web.in_steady_use(200 * MIB):
        deaf = [web.begin(f"GET /channels/{channel}", STREAM) for _ in range(60)]
        assert {web.reply(client).status for client in deaf} == {200}
        reader = web.reply(web.begin(f"GET /channels/{channel}", STREAM))
        assert [len(next_data(reader)) for _ in range(40)] == [100_000] * 40


def test_stream_opens_while_every_turn_to_read_is_taken():
    class StuckOnPages:
        async def run(self, flow):
            if isinstance(next(flow).request, Poll):
                await asyncio.Future()
            return Located(OLDEST, 0, 0)

    async def open_a_stream():
        pages = Pages(StuckOnPages(), Conversation(5, time.monotonic))
        polls = [asyncio.create_task(pages.poll(Poll(Filter("c"), OLDEST, 1))) for _ in range(20)]
        await asyncio.sleep(0)
        assert (await pages.locate(Locate(Filter("c")))).cursor == OLDEST
        assert not any(poll.done() for poll in polls)

    asyncio.run(open_a_stream())


def test_batch_of_many_events_is_streamed_and_paged_whole_and_in_order(shared, channel):
    receipts = shared.bus.publish_many(channel, [Event(n) for n in range(25_000)])
    expected = [(n, receipt.id, receipt.cursor) for n, receipt in enumerate(receipts)]

    def places(events):
        return [(event["data"], event["id"], event["cursor"]) for event in events]

    with crowded(shared) as web:
        path = f"/channels/{channel}?after={receipts[2].cursor}&limit=24990"
        lines = web.reply(web.begin(f"GET {path}", STREAM)).read().splitlines()
        streamed = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
        assert places(streamed) == expected[3:24_993]
        _, page = web.get(path)
        assert places(page["events"]) == expected[3:10_003]
        assert (page["cursor"], page["truncated"]) == (receipts[10_002].cursor, True)


def test_batch_with_more_members_than_a_node_takes_is_refused_before_they_are_parsed(shared):
    member = b'{"specversion":"1.0","id":"1","source":"s","type":"t"}'
    with crowded(shared) as web:
        status, error = web.post("/channels/c", b"[%b]" % b",".join([member] * 100_001), BATCH)
        assert (status, "at most 100,000 events" in error["message"]) == (413, True)
        limit = web.process.memory_info().vms + 300 * MIB
        web.process.rlimit(resource.RLIMIT_AS, (limit, limit))
        assert web.post("/channels/c", b"[%b1]" % (b"1," * 8_000_000), BATCH)[0] == 400


def test_large_batch_is_stored_beside_a_steady_publisher(shared, channel):
    envelope = {"specversion": "1.0", "source": "s", "type": "t"}
    body = json.dumps([envelope | {"id": str(n), "data": n} for n in range(20_000)])
    with crowded(shared) as web, web.in_steady_use():
        replies = [web.post(f"/channels/{channel}", body, BATCH) for _ in range(2)]
    assert [(status, len(receipts)) for status, receipts in replies] == [
        (201, 20_000),
        (200, 20_000),
    ]
    assert shared.data(channel) == list(range(20_000))


@pytest.mark.soak
def test_metrics_and_the_first_channels_are_served_while_pages_have_no_room(start):
    node = start()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(node.bus.publish, map(str, range(1003))))
    node.bus.publish_many("0", [Event("x" * 500_000)] * 20)
    limits = "Limits(connections=100, page_bytes=1 << 20, crowded_patience_s=60, turn_s=2)"
    with crowded(node, limits=limits) as web:
        deaf = web.begin("GET /channels/0")
        unread = web.reply(deaf)
        assert unread.status == 200
        with web.open("GET", "/channels/0") as reply:
            assert "at most 1 MiB of pages" in refusal(reply)
        _, overview = web.get("/console.json")
        assert (len(overview["status"]["channels"]), overview["channel_count"]) == (1000, 1003)
        assert web.get("/metrics")[1].count("tidelog_channel_events{") == 1003
        unread.close()
        deaf.close()
