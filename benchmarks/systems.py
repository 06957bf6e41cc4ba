"""The systems under test, each at full durability and through its usual Python client.

A server has `start`, `kill` and `client`. A client has a method for each workload that suits it,
and `stored`, which gives back each event's type, subject and data.
"""

import asyncio
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from unittest import mock

import nats
import psutil
import redis
from events import TYPE, batches, data, decode, encode, subject

from tidelog.client import Event, connect, start_node
from tidelog.journal.tail.segment import HEADER_BYTES


def program(name: str) -> str:
    if found := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return found
    sys.exit(f"{name} is not on PATH. On Debian or Ubuntu: apt install {name}")


def version(name: str) -> str:
    words = subprocess.check_output([program(name), "--version"], text=True).split()
    return next(word for word in words if word.startswith("v")).lstrip("v=")


def jetstream_syncs() -> bool:
    return [*map(int, version("nats-server").split(".")[:2])] >= [2, 10]


def wait_until(is_so: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 600
    while not is_so():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.25)


class Server:
    process = None

    def __init__(self, folder: Path, environment: dict[str, str] | None = None) -> None:
        self.folder, self.environment = folder, os.environ | (environment or {})
        folder.mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def launch(self, *command: object) -> None:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        words = list(map(str, command))
        self.process = subprocess.Popen(words, env=self.environment, process_group=0, **quiet)
        while True:
            assert self.process.poll() is None, f"{command[0]} did not start"
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.002)

    def processes(self) -> list[psutil.Process]:
        leader = psutil.Process(self.process.pid)
        return [leader, *leader.children(recursive=True)]

    def kill(self) -> None:
        if self.process:
            family = self.processes()
            os.killpg(self.process.pid, signal.SIGKILL)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                        time.sleep(0.001)
            self.process.stop() if hasattr(self.process, "stop") else self.process.wait()
            self.process = None

    def memory(self) -> int:
        return sum(process.memory_full_info().pss for process in self.processes())

    def processor_s(self) -> float:
        tasks = (task for p in self.processes() for task in Path(f"/proc/{p.pid}/task").iterdir())
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    def disk(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())


class Tidelog(Server):
    name = "tidelog"

    def start(self, **settings: object) -> None:
        with mock.patch.dict(os.environ, self.environment):
            self.process = start_node(self.folder, name="node", **settings)

    def client(self) -> "TidelogClient":
        return TidelogClient(self.folder)

    def segments(self) -> list[str]:
        """Those that wait to be packed, and then the tail."""
        return sorted(name for name in os.listdir(self.folder / "journal") if name.endswith(".seg"))

    def pack(self) -> None:
        """Seals the tail, as ten minutes would, and returns when every event is in a pack."""

        def is_sealed() -> bool:
            return (self.folder / "journal" / self.segments()[-1]).stat().st_size == HEADER_BYTES

        if not is_sealed():
            self.kill()
            self.start(segment_age=0.1)
            wait_until(is_sealed, "an empty tail")
            self.process.stop()
            self.start()
        wait_until(lambda: len(self.segments()) == 1, "packing")


class TidelogClient:
    def __init__(self, folder: Path) -> None:
        self.bus = connect(folder, timeout=60)

    def publish_one(self, value: dict, about: str) -> None:
        self.bus.publish("events", value, type=TYPE, subject=about)

    def publish_batches(self, numbers: range, subject: Callable[[int], str] = subject) -> None:
        for batch in batches(numbers):
            events = [Event(data(n), type=TYPE, subject=subject(n)) for n in batch]
            self.bus.publish_many("events", events)

    def publish_stream(self, numbers: range) -> None:
        with self.bus.publisher("events") as out:
            for n in numbers:
                out.send(data(n), type=TYPE, subject=subject(n))

    def replay(self, about: str | None = None) -> Iterator[dict]:
        return (event.data for event in self.bus.read("events", subject=about))

    def stored(self) -> Iterator[tuple]:
        return ((event.type, event.subject, event.data) for event in self.bus.read("events"))

    def count(self) -> int:
        return sum(channel["events"] for channel in self.bus.status()["channels"])

    def follow(self) -> Iterator[dict]:
        return (event.data for event in self.bus.subscribe("events", after="0"))


class Redis(Server):
    name = "Redis"

    def start(self, rewrites: bool = True) -> None:
        durable = "--appendonly", "yes", "--appendfsync", "always", "--save", ""
        if not rewrites:
            durable += "--auto-aof-rewrite-percentage", 0
        place = "--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder
        self.launch(program("redis-server"), *durable, *place, "--repl-diskless-sync-delay", 0)
        with socket.create_connection(("127.0.0.1", self.port)) as probe:
            while probe.sendall(b"PING\r\n") or not probe.recv(1000).startswith(b"+PONG"):
                time.sleep(0.002)

    def _await_rewrite(self) -> None:
        client = self.client().redis

        def is_done() -> bool:
            info = client.info()
            return not (info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"])

        wait_until(is_done, "Redis")

    def rewrite(self) -> None:
        """Has the append-only file rewritten, which compresses it."""
        client = self.client().redis
        self._await_rewrite()
        client.bgrewriteaof()
        self._await_rewrite()
        assert client.info()["aof_last_bgrewrite_status"] == "ok"

    def disk(self) -> int:
        """Leaves out what a killed rewrite left behind, and what a finished one has replaced."""
        self._await_rewrite()
        manifest = self.folder / "appendonlydir" / "appendonly.aof.manifest"
        if not manifest.exists():  # Before Redis 7, there is one file.
            return (self.folder / "appendonly.aof").stat().st_size
        lines = [line.split() for line in manifest.read_text().splitlines()]
        files = [dict(zip(words[::2], words[1::2])) for words in lines]
        kept = [manifest.with_name(file["file"]) for file in files if file["type"] != "h"]
        return sum(path.stat().st_size for path in [manifest, *kept])

    def client(self) -> "RedisClient":
        return RedisClient(self.port)


class RedisClient:
    def __init__(self, port: int) -> None:
        assert redis.utils.HIREDIS_AVAILABLE
        self.redis = redis.Redis("127.0.0.1", port, protocol=2, socket_timeout=None)

    def publish_one(self, value: dict, about: str) -> None:
        self.redis.xadd("events", {"type": TYPE, "subject": about, "data": encode(value)})

    def publish_batches(self, numbers: range) -> None:
        for batch in batches(numbers):
            pipeline = self.redis.pipeline(transaction=False)
            for n in batch:
                fields = {"type": TYPE, "subject": subject(n), "data": encode(data(n))}
                pipeline.xadd("events", fields)
            pipeline.execute()

    publish_stream = publish_batches

    def entries(self) -> Iterator[dict]:
        after = b"-"
        while page := self.redis.xrange("events", after, "+", count=2000):
            yield from (fields for _, fields in page)
            after = b"(" + page[-1][0]

    def replay(self) -> Iterator[dict]:
        return (decode(fields[b"data"]) for fields in self.entries())

    def stored(self) -> Iterator[tuple]:
        for fields in self.entries():
            yield fields[b"type"].decode(), fields[b"subject"].decode(), decode(fields[b"data"])

    def count(self) -> int:
        return self.redis.xlen("events")

    def follow(self) -> Iterator[dict]:
        after = b"0"
        while True:
            ((_, page),) = self.redis.xread({"events": after}, block=0)
            yield from (decode(fields[b"data"]) for _, fields in page)
            after = page[-1][0]


class PackedRedis(Redis):
    """A whole batch in one entry: quick, but events have no ids or positions of their own."""

    name = "Redis, packed"

    def client(self) -> "PackedRedisClient":
        return PackedRedisClient(self.port)


class PackedRedisClient(RedisClient):
    def publish_batches(self, numbers: range) -> None:
        for batch in batches(numbers):
            packed = encode([(TYPE, subject(n), data(n)) for n in batch])
            self.redis.xadd("events", {"batch": packed})

    def stored(self) -> Iterator[tuple]:
        return (tuple(event) for fields in self.entries() for event in decode(fields[b"batch"]))


class JetStream(Server):
    name = "JetStream"

    def start(self, syncing: bool = True) -> None:
        sync = "sync_interval: always" if syncing and jetstream_syncs() else ""
        config = (
            f'listen: 127.0.0.1:{self.port}\njetstream {{\nstore_dir: "{self.folder}"\n{sync}\n}}'
        )
        (self.folder / "nats.conf").write_text(config)
        self.launch(program("nats-server"), "--config", self.folder / "nats.conf")
        client = self.client()
        client.run(client.stream.add_stream(name="events", subjects=["events.>"], storage="file"))
        client.close()

    def client(self) -> "JetStreamClient":
        return JetStreamClient(self.port)


class JetStreamClient:
    """The type and the subject go in the NATS subject, which is what JetStream can filter by."""

    def __init__(self, port: int) -> None:
        self.run = asyncio.new_event_loop().run_until_complete
        self.connection = self.run(nats.connect(f"127.0.0.1:{port}", allow_reconnect=False))
        self.stream = self.connection.jetstream(timeout=60)

    def close(self) -> None:
        self.run(self.connection.close())

    def publish_each(self, numbers: range) -> None:
        async def publish() -> None:
            for n in numbers:
                await self.stream.publish(f"events.{TYPE}.{subject(n)}", encode(data(n)))

        self.run(publish())

    def publish_batches(self, numbers: range) -> None:
        async def publish(batch: range) -> None:
            send = self.stream.publish_async
            acks = [await send(f"events.{TYPE}.{subject(n)}", encode(data(n))) for n in batch]
            await asyncio.gather(*acks)

        for batch in batches(numbers):
            self.run(publish(batch))

    def fill(self, numbers: range) -> None:
        """Only to set up what is read later, so only each batch's last event is acknowledged."""

        async def publish(batch: range) -> None:
            for n in batch[:-1]:
                await self.connection.publish(f"events.{TYPE}.{subject(n)}", encode(data(n)))
            await self.stream.publish(
                f"events.{TYPE}.{subject(batch[-1])}", encode(data(batch[-1]))
            )

        for batch in batches(numbers):
            self.run(publish(batch))

    def messages(self, where: str) -> Iterator[nats.aio.msg.Msg]:
        """Through an ephemeral consumer, which the server removes once it is idle."""
        config = nats.js.api.ConsumerConfig(
            filter_subject=where, ack_policy="none", mem_storage=True
        )
        consumer = self.run(self.stream.add_consumer("events", config))
        pull = self.run(self.stream.pull_subscribe_bind(consumer.name, "events"))
        left = consumer.num_pending
        while left:
            page = self.run(pull.fetch(min(left, 2000), timeout=60))
            left -= len(page)
            yield from page

    def replay(self, about: str | None = None) -> Iterator[dict]:
        where = f"events.{TYPE}.{about}" if about else "events.>"
        return (decode(message.data) for message in self.messages(where))

    def stored(self) -> Iterator[tuple]:
        for message in self.messages("events.>"):
            yield *message.subject.removeprefix("events.").rsplit(".", 1), decode(message.data)


class SQLite(Server):
    name = "SQLite"

    def start(self) -> None:
        database = self.client().database
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("CREATE TABLE events (id INTEGER PRIMARY KEY, type, subject, data)")
        database.close()

    def client(self) -> "SQLiteClient":
        return SQLiteClient(self.folder / "events.db")


class SQLiteClient:
    INSERT = "INSERT INTO events (type, subject, data) VALUES (?, ?, ?)"

    def __init__(self, path: Path) -> None:
        self.database = sqlite3.connect(path, timeout=60)
        self.database.execute("PRAGMA synchronous=FULL")

    def publish_one(self, value: dict, about: str) -> None:
        with self.database:
            self.database.execute(self.INSERT, (TYPE, about, encode(value)))

    def publish_batches(self, numbers: range) -> None:
        for batch in batches(numbers):
            with self.database:
                rows = [(TYPE, subject(n), encode(data(n))) for n in batch]
                self.database.executemany(self.INSERT, rows)

    def replay(self) -> Iterator[dict]:
        return (decode(text) for (text,) in self.database.execute("SELECT data FROM events"))

    def stored(self) -> Iterator[tuple]:
        rows = self.database.execute("SELECT type, subject, data FROM events")
        return ((type, about, decode(text)) for type, about, text in rows)
