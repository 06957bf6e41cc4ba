"""One row is bounded, in every format and however it arrives."""

import gzip
import json
import resource
import subprocess
import tracemalloc
from itertools import chain, repeat

import pytest

from support import TIDELOG, tidelog
from tidelog.client import TooLargeError
from tidelog.model.limits import MIB
from tidelog.tools.importing import Options, csv_rows, import_file, run
from tidelog.tools.importing.content import Content
from tidelog.tools.importing.events import read_events
from tidelog.tools.importing.rows import BadRowError, Rejects

OVER = "the row is over 64 MiB"


def under_1_gib():
    resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))


def packed(head, unit, mebibytes, tail=b""):
    """Gzip members may follow each other, so a huge row is quick to make."""
    middle = gzip.compress(unit * (MIB // len(unit)))
    return gzip.compress(head) + middle * mebibytes + gzip.compress(tail)


def rows(chunks, name="file", **options):
    events = read_events(iter(chunks), name, Options(**options), Rejects())
    return [(line, json.loads(bytes(event.data))) for line, event, _ in events]


@pytest.mark.soak
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("format", "content", "expected"),
    [
        ("json", (b"[1,\n[", b"[],", 63, b"0]]"), "line 2: 1 events of 63 MiB"),
        ("json", (b"[1,\n[", b"{},", 4000), f"line 2: {OVER}"),
        ("json", (b'1\n"', b"x", 4000), f"line 2: {OVER}"),
        ("json", (b"1\n", b"9", 4000), f"line 2: {OVER}"),
        ("jsonl", (b'1\n"', b"x", 4000), f"line 2: {OVER}"),
        ("csv", (b"a,b\n1,2\n", b"x", 4000), f"line 3: {OVER}"),
        ("csv", (b"a,b\n1,2\n", b"ab,", 63, b"\n"), "line 3: the row has over 8,388,608 cells"),
        ("csv", (b"a,b\n1,2\n3,", b"\1", 20, b"\n"), f"line 3: {OVER}"),
        ("csv", (b'a,b\n1,2\n3,"', b"\n", 4000), "line 3: a quote is unclosed, or its row is over"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_huge_row_is_refused_by_its_line_after_the_rows_before_it_are_stored(
    shared, channel, format, content, expected
):
    command = "publish", channel, "--file", "-", "--format", format, "--dir", shared.dir
    result = tidelog(*command, input=packed(*content), status=1, preexec_fn=under_1_gib)
    error = result.stderr.decode().splitlines()[-1]
    assert error.startswith(f"error: too_large: {expected}") and "1 event was stored" in error
    assert len(shared.data(channel)) == 1


@pytest.mark.parametrize(
    ("name", "content", "size"),
    [
        ("a.json", (b"[[\n", b"1,   ", 75, b"1]]"), 75 * (MIB // 5) * 2 + 3),
        ("a.jsonl", (b'"', b"x", 63, b'"\n'), 63 * MIB + 2),
        ("a.csv", (b'a,b\n1,"', b",", 63, b'"\n'), 63 * MIB + len('{"a":"1","b":""}')),
    ],
    ids=["indented json", "jsonl", "csv"],
)
def test_row_that_fits_the_largest_event_is_read(name, content, size):
    events = read_events(iter([packed(*content)]), name, Options(), Rejects())
    assert [len(event.data) for _, event, _ in events] == [size]


@pytest.mark.soak
def test_largest_row_is_stored_within_1_gib(start, tmp_path):
    node = start(max_event_size="64MiB", max_batch_size="64MiB", write_timeout="9s")
    (path := tmp_path / "a.json.gz").write_bytes(packed(b'["', b"x", 63, b'"]'))
    tidelog("publish", "c", "--file", path, "--dir", node.dir, preexec_fn=under_1_gib)
    assert [len(event.data) for event in node.bus.read("c", raw=True)] == [63 * MIB + 2]


@pytest.mark.parametrize("element", [b"[],", b'"ab",', b'{"a":1},'])
def test_row_of_many_values_takes_no_more_memory_than_a_few_copies_of_its_text(element):
    chunk = element * ((1 << 16) // len(element))
    tracemalloc.start()
    try:
        content = chain([b'[{"a":['], repeat(chunk, 64), [b"0]}]"])
        assert len(list(read_events(content, "a.json", Options(), Rejects()))) == 1
        assert tracemalloc.get_traced_memory()[1] < 4 * 4 * MIB
    finally:
        tracemalloc.stop()


def test_long_first_line_that_trickles_in_is_not_judged_again_for_every_chunk():
    judged = []
    assert len(Content(repeat(b"x" * 4096)).preview(lambda start: judged.append(len(start)))) == MIB
    assert sum(judged) < 3 * MIB


def test_cells_are_counted_across_the_lines_of_a_row_and_not_inside_quotes(monkeypatch):
    monkeypatch.setattr(csv_rows, "MAX_CELLS", 4)
    table = b'a,b,c\n1,2,3\n"x,,,,\n,,,"",,",y"z,",,,,,"\n'
    assert rows([table], "a.csv")[1] == (3, {"a": 'x,,,,\n,,,",,', "b": 'y"z', "c": ",,,,,"})
    with pytest.raises(BadRowError, match="over 4 cells") as caught:
        rows([table, b'"x\n",' * 9], "a.csv")
    assert caught.value.line == 5


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_rows_after_a_cell_of_many_lines_keep_their_line_numbers(ending):
    chunks = [b'a,b\n1,2\n3,"', *[(b"x" + ending) * 300] * 3, b'"\n4,5\n']
    assert rows(chunks, "a.csv")[1:] == [
        (3, {"a": "3", "b": f"x{ending.decode()}" * 900}),
        (904, {"a": "4", "b": "5"}),
    ]


def test_quote_that_stays_open_on_a_pipe_is_pointed_out_before_the_pipe_ends(shared, channel):
    command = TIDELOG, "publish", channel, "--file", "-", "--format", "csv", "--dir", shared.dir
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as importer:
        print('a,b\n1,2\n3,"4\n' + "5,6\n" * 1000, file=importer.stdin, flush=True)
        assert importer.stderr.readline().startswith("line 3: a quote is still open after 1,000")
        importer.stdin.close()
        assert "line 3: a quote is unclosed" in importer.stderr.read()


def test_time_that_no_event_could_hold_is_refused_unread():
    row = json.dumps({"at": "2026-03-01 12:00+01 " + "(" * MIB}).encode()
    with pytest.raises(BadRowError, match="is not a date"):
        rows([row], time_field="at")


def test_row_that_is_too_much_for_a_small_machine_is_refused_by_name(shared, channel, monkeypatch):
    def starved(*_):
        raise MemoryError

    monkeypatch.setattr(run, "read_events", starved)
    with pytest.raises(TooLargeError, match=r"^line 1: the row needs more memory"):
        import_file(shared.bus, channel, "/dev/null", Options())
