"""`tidelog config`, and what a backup holds of the settings and of who is admitted."""

import json

import pytest

from support import only_error, tidelog, wait_for
from tidelog.client import start_node
from tidelog.transport.directory.keys import format_key

ANY_PORT = "127.0.0.1:0"
"""So that a node's backup can run beside it."""


def config(dir, *words, **options):
    return tidelog("config", *words, "--dir", dir, **options)


def shown(dir):
    settings = json.loads(config(dir, "show", "--json").stdout)
    return {key: (own["value"], own["source"]) for key, own in settings.items()}


@pytest.mark.soak
def test_setting_outlives_restarts_and_keeps_the_rest_of_the_file(tmp_path):
    (file := tmp_path / "tidelog.toml").write_text("# Ours.\n[channels.logs]\nage = '1d'\n")
    config(tmp_path, "set", "retention-size", "2GB")
    config(tmp_path, "set", "name", 'Anna\'s "pi"')
    for _ in range(2):
        with start_node(tmp_path):
            assert shown(tmp_path)["retention_size"] == (2_000_000_000, "file")
            assert tidelog("status", "--dir", tmp_path).stdout.startswith('Anna\'s "pi" ')
    config(tmp_path, "unset", "retention_size")
    assert shown(tmp_path)["retention_size"] == (None, "default")
    assert "# Ours." in file.read_text() and "age = '1d'" in file.read_text()


def test_show_gives_what_the_running_node_has_and_where_from(start, monkeypatch):
    monkeypatch.setenv("TIDELOG_CACHE_AGE", "90m")
    node = start(write_timeout="1250ms")
    monkeypatch.delenv("TIDELOG_CACHE_AGE")
    assert "once the node is restarted" in config(node.dir, "set", "dedup_ids", "5").stderr
    assert "without the flag" in config(node.dir, "set", "write_timeout", "3s").stderr
    settings, table = shown(node.dir), config(node.dir, "show")
    assert settings["write_timeout"] == (1.25, "flag") and settings["cache_age"][1] == "variable"
    assert settings["dedup_ids"] == (1_000_000, "default") and "dedup_ids was" in table.stderr
    assert ["write_timeout", "1.25s", "flag"] in map(str.split, table.stdout.splitlines())
    node.stop()
    assert shown(node.dir)["dedup_ids"] == (5, "file")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("set", "retension_size", "1GB"), "Did you mean retention_size?"),
        (("set", "retention_size", "plenty"), "is not a size"),
        (("set", "name", ""), "is not a name"),
        (("unset", "peers"), "is not a setting"),
        (("unset", "lisen"), "Did you mean listen?"),
    ],
)
def test_bad_change_is_refused_and_changes_nothing(tmp_path, words, cause):
    (file := tmp_path / "tidelog.toml").write_text(before := 'name = "a"\n[peers]\n')
    assert cause in only_error(config(tmp_path, *words, status=1))
    assert file.read_text() == before


def test_unset_mends_a_misspelt_setting(tmp_path):
    (tmp_path / "tidelog.toml").write_text('retention-size = "1GB"\n')
    config(tmp_path, "show", status=1)
    config(tmp_path, "unset", "retention-size")
    assert shown(tmp_path)["retention_size"] == (None, "default")


@pytest.mark.sampled
@pytest.mark.parametrize("is_running", [True, False])
def test_backup_holds_the_settings_in_force(start, tmp_path, monkeypatch, is_running):
    config(tmp_path / "a", "set", "retention_age", "7d")
    monkeypatch.setenv("TIDELOG_CACHE_AGE", "1m")
    node = start(listen=ANY_PORT, retention_size="5MB", retention_age="none", dedup_ids=7)
    monkeypatch.delenv("TIDELOG_CACHE_AGE")
    config(node.dir, "set", "dedup_ids", "8")
    if not is_running:
        node.stop()
    tidelog("backup", copy := tmp_path / "copy", "--dir", node.dir)
    with start_node(copy) as restored:
        assert restored.address
        settings = {key: value for key, (value, _) in shown(copy).items()}
    wanted = {"retention_size": 5_000_000, "retention_age": None, "cache_age": 60, "dedup_ids": 8}
    assert wanted.items() <= settings.items()


@pytest.mark.soak
def test_removal_is_audited_and_a_restore_that_undoes_it_warns_once(start, tmp_path):
    hub, stolen = start("hub", listen=ANY_PORT), start("stolen")
    tidelog("peer", "add", "stolen", "--key", stolen.key, "--dir", hub.dir)
    tidelog("backup", copy := tmp_path / "copy", "--dir", hub.dir)
    tidelog("peer", "remove", "stolen", "--dir", hub.dir)
    for kind in "peer_added", "peer_removed":
        assert [(own["peer"], own["key"]) for own in hub.audit(kind)] == [("stolen", stolen.key)]
    stolen.process.add_peer("hub", hub.key, hub.address)
    (refusal, *_) = wait_for(lambda: hub.audit("key_refused"))
    assert "peer stolen, which was removed" in refusal["message"] and "command" not in refusal
    said = []
    for _ in range(2):
        try:
            said.append(tidelog("start", "--dir", copy).stderr)
        finally:
            tidelog("stop", "--dir", copy)
    assert "restored from a backup" in said[0] and "stolen" in said[0] and "warning" not in said[1]
    assert tidelog("audit", "--dir", copy).stdout.count('"restored"') == 1


@pytest.mark.soak
def test_start_that_fails_does_not_use_up_the_warning_of_a_restore(start, tmp_path):
    hub = start("hub", listen=True)
    hub.restart(listen=hub.address)
    tidelog("peer", "add", "stolen", "--key", format_key(bytes(32)), "--dir", hub.dir)
    tidelog("backup", copy := tmp_path / "copy", "--dir", hub.dir)
    try:
        assert "in use" in tidelog("start", "--dir", copy, status=78).stderr
        hub.stop()
        assert "restored from a backup" in tidelog("start", "--dir", copy).stderr
    finally:
        tidelog("stop", "--dir", copy)
