"""Invitations, as an operator and a device use them."""

import configparser
import json
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from support import ROOT, TIDELOG, only_error, tidelog, wait_for
from tidelog.client import InvalidConfigError, connect, start_node
from tidelog.transport.directory.config import load_roster, load_settings
from tidelog.transport.directory.keys import KeyPair, format_key
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.directory.tokens import Token
from tidelog.transport.messages.client import GetStatus, Hello, Publish, Sync
from tidelog.transport.messages.envelope import encode
from tidelog.transport.sockets.connection import Connection
from tidelog.transport.sockets.targets import Remote

GRANTS = "--receive", "readings.{name}", "--send", "commands.{name}", "--send", "commands.all"


@pytest.fixture
def hub(start):
    return start("hub", listen=True)


def invite(hub, *flags, address=None):
    where = "--dir", hub.dir, "--address", address or hub.address
    (token,) = tidelog("invite", "add", *where, *GRANTS, *flags).stdout.splitlines()
    return token


def join(token, dir, *flags, status=0):
    return tidelog("join", token, "--dir", dir, "--timeout", "60s", *flags, status=status)


def refusal(token, dir, *flags):
    return only_error(join(token, dir, *flags, status=1))


def invitations(hub):
    return json.loads(tidelog("invite", "list", "--json", "--dir", hub.dir).stdout)


def peers(dir):
    return {peer.name: peer for peer in load_roster(NodeDirectory(dir)).peers}


def name_of(dir):
    return load_settings(NodeDirectory(dir), {}).name


@pytest.mark.soak
def test_twenty_copies_of_an_image_join_at_once_and_each_has_only_its_own(hub, tmp_path):
    token, image = invite(hub, "--uses", 20), tmp_path / "image"
    tidelog("config", "set", "retention_size", "1GB", "--dir", image)
    copies = [shutil.copytree(image, tmp_path / f"copy{n}") for n in range(20)]
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda copy: join(token, copy), copies))
    names = [name_of(copy) for copy in copies]
    assert set(names) == set(peers(hub.dir)) and len(set(names)) == 20
    assert len({peer.key for peer in peers(hub.dir).values()}) == 20
    for name in [*names, "all"]:
        hub.bus.publish(f"commands.{name}", name)

    def boot(copy, name, other):
        with start_node(copy) as node, connect(copy) as bus:
            node.add_peer("hub", hub.key, hub.address)  # It asks for, and offers, everything.
            bus.publish(f"readings.{name}", name)
            bus.publish(f"readings.{other}", "forged")
            bus.sync()
            return {event.data for event in bus.read("*")}

    with ThreadPoolExecutor(3) as pool:
        held = list(pool.map(boot, copies, names, [*names[1:], names[0]]))
    assert held == [{name, "all", "forged"} for name in names]
    stored = [(event.channel, event.source, event.data) for event in hub.bus.read("readings.*")]
    assert sorted(stored) == [(f"readings.{name}", name, name) for name in sorted(names)]
    assert sorted(record["peer"] for record in hub.audit("peer_joined")) == sorted(names)
    assert refusal(token, tmp_path / "one-more").startswith("forbidden: invitation")


def test_copy_of_a_booted_image_is_refused_until_it_has_its_own_key(hub, start, tmp_path):
    token, image = invite(hub, "--uses", 5), start("image")
    image.stop()
    one, two = (shutil.copytree(image.dir, tmp_path / name) for name in ("one", "two"))
    join(token, one)
    assert "conflict: this key is already listed" in (error := refusal(token, two))
    assert "tidelog key --new" in error and not peers(two)
    tidelog("key", "--new", "--dir", two)
    join(token, two)
    assert len(peers(hub.dir)) == 2 and {name_of(one), name_of(two)} == set(peers(hub.dir))


def test_running_node_takes_its_name_and_the_mirror_of_the_grants(hub, start):
    token, gateway = invite(hub, "--linger", "1s", "--budget", "1GB/1d"), start("pi")
    assert "came from a flag" in join(token, gateway.dir, "--name", "gw7").stderr
    gateway.bus.publish("readings.gw7", 1)
    gateway.bus.sync()
    assert [(event.source, event.origin) for event in hub.bus.read("*")] == [("gw7", "gw7")]
    mirror = peers(gateway.dir)["hub"]
    assert (mirror.send, mirror.receive) == (("readings.gw7",), ("commands.gw7", "commands.all"))
    assert gateway.peer("hub")["budget_left_bytes"]


@pytest.mark.parametrize("is_killed", [False, True], ids=["cut", "hub killed"])
def test_join_whose_reply_is_lost_can_be_repeated_and_spends_one_use(
    hub, proxy, tmp_path, is_killed
):
    def lose_the_reply(_):
        if is_lossy and peers(hub.dir):
            raise ConnectionResetError

    is_lossy, dir = True, tmp_path / "gw"
    token = invite(hub, address=proxy(hub, lose_the_reply).address)
    while not peers(hub.dir):
        failed = tidelog("join", token, "--dir", dir, "--timeout", "0s", status=1)
    assert only_error(failed).startswith("node_unavailable") and not peers(dir)
    is_lossy = False
    if is_killed:
        hub.restart()
    join(token, dir)
    assert "joined before" in join(token, dir).stderr
    assert list(peers(hub.dir)) == [name_of(dir)] and list(peers(dir)) == ["hub"]
    assert invitations(hub)[0]["used"] == len(hub.audit("peer_joined")) == 1


def test_join_outlasts_a_hub_that_is_killed_before_it_has_decided(hub, tmp_path):
    token, directory = invite(hub), NodeDirectory(tmp_path / "gw")
    with ThreadPoolExecutor() as pool:
        with NodeDirectory(hub.dir).editing():
            joining = pool.submit(join, token, directory.path)
            wait_for(directory.attempt_file.exists)
            hub.kill()
        assert not peers(hub.dir)
        hub.start()
        joining.result()
    assert list(peers(hub.dir)) == [name_of(directory.path)]
    assert invitations(hub)[0]["state"] == "spent"


@pytest.mark.soak
def test_unit_names_a_device_at_first_boot_and_joins_once_the_hub_is_there(hub, tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    text = (
        (ROOT / "docs/tidelog-join.service")
        .read_text()
        .replace("/opt/tidelog/bin/tidelog", TIDELOG)
    )
    unit.read_string(text.replace("/var/lib/tidelog", str(dir := tmp_path / "gw")))
    service = unit["Service"]
    dir.mkdir()
    (token := Path(service["StandardInput"].removeprefix("file:"))).write_text(invite(hub))
    hub.stop()

    def run(line):
        with token.open() as stdin:
            environment = dict([service["Environment"].split("=")])
            command = shlex.split(line.removeprefix("-"))
            return subprocess.Popen(
                command, stdin=stdin, stderr=subprocess.PIPE, env=environment | {"PATH": "/bin"}
            )

    with run(service["ExecStartPre"]) as first:
        assert first.wait() == 1
    with start_node(dir), connect(dir) as bus, run(service["ExecStart"]) as patient:
        try:
            bus.publish(f"readings.{(name := name_of(dir))}", "before the join")
            assert b"Still trying" in patient.stderr.readline()
        finally:
            hub.start()
        assert patient.wait() == 0 and not token.exists()
        bus.sync()
    assert name.startswith("node-") and [e.source for e in hub.bus.read("*")] == [name]


def test_spent_expired_and_removed_tokens_admit_nothing(hub, tmp_path):
    spent, expired, removed = invite(hub), invite(hub, "--expires", "1ms"), invite(hub)
    join(spent, tmp_path / "first", "--name", "first")
    tidelog("invite", "remove", invitations(hub)[2]["id"], "--dir", hub.dir)
    wait_for(lambda: [row["state"] for row in invitations(hub)] == ["spent", "expired"])
    for token, cause in (spent, "no use left"), (expired, "expired at"), (removed, "removed"):
        error = refusal(token, tmp_path / "late")
        assert error.startswith("forbidden: ") and cause in error
    assert list(peers(hub.dir)) == ["first"] and not peers(tmp_path / "late")
    assert hub.audit("join_refused") and hub.audit("invitation_removed")


def test_refused_device_does_not_start_under_the_host_name_of_its_image(hub, tmp_path):
    token, copies = invite(hub), [tmp_path / "one", tmp_path / "two"]
    join(token, tmp_path / "first")
    for copy in copies:
        assert refusal(token, copy, "--name", "hub").startswith("forbidden")
    one, two = map(name_of, copies)
    assert one != two and one.startswith("node-")


def test_token_with_any_character_changed_or_missing_is_refused_and_not_repeated():
    text = (token := Token("hub.example:7400", bytes(32), KeyPair.generate())).format()
    assert Token.parse(text) == token
    for at, letter in enumerate(text):
        for altered in (
            text[:at],
            *(text[:at] + c + text[at + 1 :] for c in "ab7é" if c != letter),
        ):
            with pytest.raises(InvalidConfigError) as raised:
                Token.parse(altered)
            assert text[10:20] not in str(raised.value)


def test_well_formed_token_with_another_secret_admits_nothing(hub, tmp_path):
    real = Token.parse(invite(hub))
    forged = Token(real.address, real.inviter_key, KeyPair.generate()).format()
    assert refusal(forged, tmp_path / "gw").startswith("forbidden") and not peers(hub.dir)


def test_token_comes_from_a_file_as_mail_and_editors_leave_it_and_is_kept_nowhere(hub, tmp_path):
    token = invite(hub)
    saved = f"\ufeff {token[:72]}\r\n{token[72:]}\r\n".encode()
    result = tidelog("join", "-", "--dir", tmp_path / "gw", input=saved)
    hub.stop()
    secret = Token.parse(token).keys.secret
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    for form in (token[70:100].encode(), secret, format_key(secret).encode()):
        assert not any(form in content for content in [*written, result.stdout, result.stderr])


def test_key_of_an_invitation_can_only_redeem(hub):
    token = Token.parse(invite(hub, "--channel", "*"))
    for request in Hello("0.1.0"), GetStatus(), Publish("c", 1, b"", None), Sync(None, 1.0):
        remote = Remote(token.address, token.inviter_key, token.keys)
        with closing(Connection(remote).dial()) as connection:
            connection.send(encode(1, request))
            assert wait_for(lambda: connection.reply_to(1)).code == "forbidden"
    assert hub.data() == [] and invitations(hub)[0]["used"] == 0


def test_key_of_an_invitation_is_no_peer(hub, start, tmp_path):
    keys = Token.parse(invite(hub, "--channel", "*")).keys
    hub.bus.publish("commands.all", 1)
    (dir := tmp_path / "thief").mkdir()
    (dir / "node.key").write_text(f"{format_key(keys.public)}\n{format_key(keys.secret)}\n")
    thief = start("thief")
    thief.bus.publish("readings.x", 2)
    thief.process.add_peer("hub", hub.key, hub.address)
    wait_for(lambda: "start with a greeting" in (thief.peer("hub")["problem"] or ""))
    assert (hub.data(), thief.data()) == ([1], [2])


def test_name_cannot_widen_a_grant(hub, tmp_path):
    token, dir = invite(hub, "--uses", 9), tmp_path / "gw"
    hub.process.add_peer("pump", format_key(bytes(32)), send="commands.pumps")
    for name in "*", "a.b", "{name}", "", "é", "x" * 65:
        assert refusal(token, dir, "--name", name).startswith("invalid_config: name")
    for name in "all", "hub", "pump", "pumps":
        assert refusal(token, dir, "--name", name).startswith("conflict")
    assert invitations(hub)[0]["used"] == 0


def test_removed_device_stays_out_and_only_a_named_invitation_hands_on_its_name(hub, tmp_path):
    token, stolen, new = invite(hub, "--uses", 9), tmp_path / "stolen", tmp_path / "new"
    join(token, stolen, "--name", "gw7")
    tidelog("peer", "remove", "gw7", "--dir", hub.dir)
    assert refusal(token, stolen).startswith("forbidden: this key was removed")
    assert refusal(token, new, "--name", "gw7").startswith("conflict: the name gw7 is kept")
    named = invite(hub, "--name", "gw7")
    assert refusal(named, stolen).startswith("forbidden")
    assert refusal(named, new, "--name", "gw8").startswith("conflict")
    join(named, new)
    assert name_of(new) == "gw7" and peers(hub.dir)["gw7"].receive == ("readings.gw7",)


def test_inviter_is_listed_under_a_name_that_is_legal_and_displaces_no_peer(start, tmp_path):
    hub = start("Anna's laptop", listen=True, dir=tmp_path / "hub")
    tidelog(
        "peer", "add", "Anna-s-laptop", "--key", format_key(bytes(32)), "--dir", tmp_path / "gw"
    )
    join(invite(hub), tmp_path / "gw")
    assert list(peers(tmp_path / "gw")) == ["Anna-s-laptop", f"Anna-s-laptop-{hub.key[:10]}"]


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ((), 2, "give its grants"),
        (("--send", "a.{Name}"), 1, "not a channel name"),
        (("--send", "a", "--expires", "0s"), 1, "expires"),
        (("--send", "a", "--expires", "9999999d"), 1, "expires"),
        (("--send", "a", "--name", "x", "--uses", 2), 1, "one device"),
        (("--send", "a", "--name", "x.y"), 1, "name"),
        (("--send", "a", "--budget", "lots"), 1, "budget"),
        (("--send", "a", "--address", "hub"), 1, "not an address"),
        (("--send", "a", "--address", "*:7400"), 1, "cannot be dialled"),
    ],
)
def test_bad_invitation_is_refused_with_its_cause(tmp_path, flags, status, cause):
    result = tidelog("invite", "add", "--address", "h:1", "--dir", tmp_path, *flags, status=status)
    assert cause in only_error(result) and not result.stdout
    assert not load_roster(NodeDirectory(tmp_path)).invitations


def test_gateway_changes_its_key_and_keeps_its_name_and_events(hub, start):
    gateway = start("gw7")
    join(invite(hub), gateway.dir, "--name", "gw7")
    hub.bus.publish("commands.gw7", 1)
    gateway.bus.sync()
    gateway.stop()
    tidelog("peer", "remove", "gw7", "--dir", hub.dir)
    tidelog("key", "--new", "--dir", gateway.dir)
    join(invite(hub, "--name", "gw7"), gateway.dir)
    gateway.start().bus.publish("readings.gw7", 2)
    gateway.bus.sync()
    assert hub.data() == gateway.data() == [1, 2]


@pytest.mark.parametrize("has_backup", [True, False])
def test_dead_hub_is_replaced_and_gets_what_a_later_joiner_holds(hub, start, tmp_path, has_backup):
    token, gateway = invite(hub), start("gw7")
    if has_backup:
        tidelog("backup", tmp_path / "new", "--dir", hub.dir)
    join(token, gateway.dir, "--name", "gw7")
    gateway.bus.publish("readings.gw7", 1)
    gateway.bus.sync()
    hub.kill()
    new = start("hub", dir=tmp_path / "new").restart(listen=hub.address)
    if not has_backup:
        token = invite(new)
        tidelog("peer", "remove", "hub", "--dir", gateway.dir)
    join(token, gateway.dir, "--name", "gw7")
    gateway.bus.sync()
    assert new.data() == [1] and list(peers(gateway.dir)) == ["hub"]
