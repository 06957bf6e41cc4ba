"""Events that reach a node twice: in a file that `tidelog read` wrote, and over a link."""

import json

import pytest
from msgspec import Raw
from msgspec.structs import replace

from support import tidelog, wait_for
from support.broker_script import BrokerScript, at, payload, publish
from support.nodes import link
from tidelog.client import Event, JournalCorruptError
from tidelog.model.batch import Batch, Entry
from tidelog.model.id_digests import generated_digests
from tidelog.model.peer_run import check_whole
from tidelog.model.printing import is_all_printed_as_is, is_printed_as_is, printed, printed_parts
from tidelog.model.run import OpenRun
from tidelog.model.run_maker import RunMaker
from tidelog.model.steps import STEP_BYTES, finish
from tidelog.transport.messages.client import Failure
from tidelog.transport.messages.internal.link import Store
from tidelog.transport.messages.internal.reader import FindGenerated, IdDigests
from tidelog.transport.messages.internal.writer import Append


def carry(source, target, rows=slice(None)):
    """Imports these rows of what `source` has, and returns how many were new."""
    lines = tidelog("read", "c", "--dir", source.dir).stdout.splitlines(keepends=True)
    file = target.dir.with_name("carried.jsonl")
    file.write_text("".join(lines[rows]))
    said = tidelog("publish", "c", "--file", file, "--dir", target.dir).stdout
    return json.loads(said)["published"]


def join(dialler, listener):
    link(dialler, listener)
    dialler.bus.sync()


def fill(node):
    """Every shape of publish, with enough of each to cross a link as a run. Returns the ids."""
    node.fill("c", 30, size=1)
    node.fill("c", 30, size=3, subject="pump", source="plc")
    node.fill("c", 1200, size=1200)
    node.bus.publish("c", b"\xff")
    node.bus.publish("c", "given", id="alone")
    node.bus.publish_many("c", [Event(n, id=f"given-{n}") for n in range(10)])
    node.bus.publish_many("c", [Event(id="alone"), Event(1), Event(2, id="mixed"), Event(3)])
    return node.ids()


def assert_each_once(ids, *nodes):
    for node in nodes:
        assert sorted(node.ids()) == sorted(ids), node.name
        assert node.count("c") == len(ids), node.name


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
@pytest.mark.parametrize("rows", [slice(None), slice(1, None, 2)], ids=["whole", "part"])
def test_link_that_returns_after_an_import_delivers_each_event_once(start, rows, restarts):
    gateway = start("gateway", segment_size="4KiB")
    hub = start("hub", listen=True, segment_size="4KiB")
    ids = fill(gateway)
    gateway.wait_until_packed()
    assert carry(gateway, hub, rows) == len(ids[rows])
    ids.append(gateway.bus.publish("c", "since the file").id)
    if restarts:
        hub.fill("other", 50, size=1)
        hub.wait_until_packed()
        hub.restart()
    join(gateway, hub)
    imported = ids[:-1][rows]
    assert hub.ids("c") == imported + [id for id in ids if id not in imported]
    assert gateway.ids("c") == ids
    assert hub.count("c") == gateway.count("c") == len(ids)


def test_import_after_the_link_adds_nothing(start):
    gateway, hub = start("gateway"), start("hub", listen=True)
    ids = fill(gateway)
    join(gateway, hub)
    assert carry(gateway, hub) == 0
    assert_each_once(ids, gateway, hub)


@pytest.mark.parametrize("first", ["the import", "the originals", "both at once"])
def test_third_node_delivers_each_event_once(start, first):
    gateway, hub, third = start("gateway"), start("hub", listen=True), start("third", listen=True)
    ids = fill(gateway)
    carry(gateway, hub, slice(10, 700))
    if first == "the import":
        join(third, hub)
        third.restart()
    elif first == "the originals":
        link(gateway, third, receive=["nothing"])
        gateway.bus.sync()
        join(third, hub)
    join(gateway, hub)
    join(third, hub)
    assert_each_once(ids, gateway, hub, third)


def test_gateway_of_release_1(start, release1):
    gateway, hub = start("gateway", release=release1), start("hub", listen=True)
    ids = fill(gateway)
    carry(gateway, hub, slice(None, None, 2))
    join(gateway, hub)
    assert_each_once(ids, hub)


def test_data_that_is_printed_otherwise_than_it_is_stored_is_the_same_data(start):
    gateway, hub = start("gateway"), start("hub", listen=True)
    for n, data in enumerate([Raw(b'{\r\n  "a": 1\n}'), "\x7f", "\x85", "\u202b°\u2069", "é€°"]):
        gateway.bus.publish("c", data)
        gateway.bus.publish("c", data, id=str(n))
    ids = gateway.ids()
    carry(gateway, hub)
    join(gateway, hub)
    assert_each_once(ids, gateway, hub)


def test_other_data_under_a_generated_id_hides_nothing(start):
    gateway, hub = start("gateway"), start("hub", listen=True)
    hub.bus.publish("c", "all is well", id=gateway.bus.publish("c", "fire").id, source="gateway")
    join(gateway, hub)
    assert (gateway.data(), hub.data()) == (["fire", "all is well"], ["all is well", "fire"])


def test_originals_take_no_place_in_the_window_of_ids(start):
    gateway, hub = start("gateway"), start("hub", listen=True, dedup_ids=20)
    gateway.fill("c", 100, size=10)
    assert carry(gateway, hub, slice(-20, None)) == 20
    join(gateway, hub)
    assert_each_once(gateway.ids(), hub)


def test_hidden_import_does_not_supersede_the_original_that_readers_get(start):
    gateway, hub = start("gateway"), start("hub", listen=True)
    for subject in ("rate", "mode"):
        gateway.bus.publish("c", subject, subject=subject)
    carry(gateway, hub)
    join(gateway, hub)
    gateway.bus.publish("c", "new mode", subject="mode")
    gateway.set_channel("c", latest=True)
    wait_for(lambda: "mode" not in gateway.data())
    assert gateway.data() == ["rate", "new mode"]
    gateway.bus.publish("c", "new rate", subject="rate")
    wait_for(lambda: gateway.data() == ["new mode", "new rate"])


def test_every_character_that_printing_changes_is_noticed():
    for character in map(chr, range(0x2100)):
        text = character.encode()
        assert is_printed_as_is(text) == (printed(text) == text), text
    for before in range(STEP_BYTES - 3, STEP_BYTES + 1):
        text = b"x" * before + "\u2028".encode()
        assert not finish(is_all_printed_as_is(text))
        assert b"".join(printed_parts(memoryview(text))) == printed(text)


# The broker alone, for what depends on the order of its steps.

STEM = "5" * 20


def original(number, stem=STEM):
    return Batch("c", 7, "gateway", number, 1, payload(f"{stem}{number:x}", Event(number)))


def carried(number):
    return Event(number, id=f"{STEM}{number:x}-0", source="gateway")


def imported_elsewhere(number):
    return Batch("c", 8, "hub", number, 1, payload(f"import{number}", carried(number)))


def originals_as_a_run(stem=STEM):
    maker = RunMaker()
    for number in range(1, 11):
        maker.add(Entry(number, 7, 0, original(number, stem)))
    (run,) = maker.flush()
    return check_whole(OpenRun(run))


def search_ends(script, sends, reply=None):
    ((to, id, read),) = sends
    assert to == "reader" and isinstance(read.query, FindGenerated)
    return script.hear("reader", id, reply or IdDigests(b""))


def hidden(sends):
    """For each entry of the group among `sends`, whether readers skip it."""
    (changes,) = [body.changes for _, _, body in sends if isinstance(body, Append)]
    return [bool(change.hidden) for change in changes if isinstance(change, Entry)]


def store(script, *fetched):
    return script.hear("peer-link", 1, Store.of(fetched))


def import_one(script, number):
    sends = script.hear("owner", 1, publish(f"t{number}", carried(number)))
    script.commit(search_ends(script, sends))


@pytest.mark.parametrize("fetched", [original(1), originals_as_a_run()], ids=["batch", "run"])
def test_original_that_commits_while_an_import_seeks_it_is_found(fetched):
    script = BrokerScript()
    search = script.hear("owner", 1, publish("t", carried(1)))
    script.commit(store(script, fetched))
    ((_, _, receipt),) = search_ends(script, search)
    assert receipt.duplicates == {0: at(1)}


def test_import_that_commits_while_its_originals_are_in_line_hides_them():
    script = BrokerScript()
    group = search_ends(script, script.hear("owner", 1, publish("t", carried(2))))
    assert store(script, originals_as_a_run()) == []
    assert hidden(script.commit(group)) == [False, True] + 8 * [False]


@pytest.mark.parametrize("order", [1, -1])
def test_later_of_the_two_in_one_page_is_hidden(order):
    script = BrokerScript()
    search = store(script, *[original(1), imported_elsewhere(1)][::order])
    assert hidden(search_ends(script, search)) == [False, True]


def test_damage_that_stops_the_search_does_not_stop_the_page():
    script, damage = BrokerScript(), Failure.of(JournalCorruptError("a pack is damaged."))
    assert hidden(search_ends(script, store(script, imported_elsewhere(1)), damage)) == [False]


def test_hidden_original_does_not_hide_the_refill_of_what_was_delivered():
    entry, ids = Entry(1, 1, 0, original(1)), {carried(1).id}
    assert finish(generated_digests(entry, ids))
    assert not finish(generated_digests(replace(entry, hidden=(0,)), ids))


def test_runs_of_other_clients_are_still_journalled_whole():
    script = BrokerScript()
    import_one(script, 1)
    assert hidden(store(script, originals_as_a_run(stem="6" * 20))) == []


def test_runs_are_journalled_whole_again_once_the_imported_ids_are_forgotten():
    script = BrokerScript(dedup_ids=1)
    import_one(script, 1)
    script.change(publish("many", *[Event()] * 10_000))
    for id in "ab":
        script.change(publish(id, Event(id=id)))
    assert hidden(store(script, originals_as_a_run())) == []
