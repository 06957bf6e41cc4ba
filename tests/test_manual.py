"""What the README, the docs and `--help` say is true."""

import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import click
import psutil
import pytest

from support import ROOT, TIDELOG, only_error, tidelog
from support.nodes import ROLES
from tidelog import cli
from tidelog.model import errors
from tidelog.model.settings import OPTIONS

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(group=cli.tidelog, path=()):
    yield path, group
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, (*path, name))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page, tmp_path):
    for code in blocks(page, "python"):
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)


def test_readme_commands_run(tmp_path):
    (script,) = [block for block in blocks(PAGES[0], "sh") if block.startswith("tidelog start")]
    path = {"PATH": f"{Path(TIDELOG).parent}{os.pathsep}{os.environ['PATH']}"}
    try:
        output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=os.environ | path)
    finally:
        tidelog("stop", cwd=tmp_path)
    assert b'"subject":"alice"' in output and b'"data":{"total": 12}' in output


def parse(line):
    words = shlex.split(re.split(r" \| | && | > ", line)[0], comments=True)[1:]
    command = cli.tidelog
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    command.make_context("tidelog", words)


def test_every_command_has_an_example_and_every_example_parses():
    examples = [
        line
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    ]
    for path, command in commands():
        assert f"tidelog {' '.join(path)}" in command.epilog
        examples += map(str.strip, command.epilog.splitlines())
    for line in examples:
        if line.startswith("tidelog ") and "--help" not in line:
            parse(line)


def test_every_flag_setting_and_error_code_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    words = set(re.findall(r"--[a-z-]+", manual)) | set(re.findall(r"`(\w+)`", manual))
    flags = {
        flag
        for _, command in commands()
        for parameter in command.params
        for flag in parameter.opts + parameter.secondary_opts
        if flag.startswith("--")
    }
    # Settings and the options of a pool are documented once, under their names in Python.
    assert {flag for flag in flags if not {flag, flag[2:].replace("-", "_")} & words} == set()
    codes = {own.code for own in vars(errors).values() if hasattr(own, "code")}
    codes.remove(errors.TidelogError.code)
    reference = (ROOT / "docs/command-line.md").read_text()
    assert "channel_full" in codes
    assert {name for name in codes | OPTIONS.keys() if f"`{name}`" not in reference} == set()


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings]
                assert anchor in slugs, (page, anchor)


def test_version_and_completion():
    from importlib.metadata import version

    assert tidelog("--version").stdout == f"tidelog {version('tidelog')}\n"
    asking = {
        "_TIDELOG_COMPLETE": "bash_complete",
        "COMP_WORDS": "tidelog read --su",
        "COMP_CWORD": "2",
    }
    assert tidelog(env=os.environ | asking).stdout == "plain,--subject\n"


def test_command_without_its_extra_says_what_to_install():
    hide = "import sys; sys.modules['uvicorn'] = None; from tidelog.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-P", "-c", hide, "http"], capture_output=True, text=True
    )
    assert "pip install '.[http]'" in only_error(result)


def test_run_tells_systemd_when_it_is_ready_and_processes_have_titles(tmp_path):
    name, dir = f"tidelog-test-{os.getpid()}", tmp_path / ("long" * 60) / ("name" * 60)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        environment = os.environ | {"NOTIFY_SOCKET": f"@{name}"}
        with subprocess.Popen([TIDELOG, "run", "--dir", dir], env=environment) as node:
            try:
                assert systemd.recv(100) == b"READY=1"
                tidelog("status", "--dir", dir)
                family = [supervisor := psutil.Process(node.pid), *supervisor.children()]
                titles = {" ".join(process.cmdline()).strip() for process in family}
                assert {f"tidelog-{role} {dir}" for role in ("supervisor", *ROLES)} <= titles
            finally:
                node.terminate()
