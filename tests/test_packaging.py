"""The project installs from a wheel and from git, and its imports point one way."""

import ast
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from support import ROOT
from tidelog.model.version import VERSION

LAYERS = ["tools", "client", "actors", "transport", "journal", "model"]
EXTRAS = ["nacl", "nats", "paho", "prometheus_client", "starlette", "uvicorn"]
STRANGERS = [("client", "actors"), ("transport", "journal")]


def source_files():
    files = [ROOT / "cli.py", ROOT / "pytest_tidelog.py"]
    for layer in LAYERS:
        files += [path for path in (ROOT / layer).rglob("*") if path.is_file()]
    return [path.relative_to(ROOT) for path in files if "__pycache__" not in path.parts]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def checkout(tmp_path):
    for path in [*source_files(), "pyproject.toml", "README.md"]:
        (tmp_path / "checkout" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / "checkout" / path)
    return tmp_path / "checkout"


def pip(*arguments, python=sys.executable):
    run(python, "-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation")


def install_and_run_demo(tmp_path, requirement):
    """The new environment borrows the dependencies from this one, but not its copy of tidelog,
    and none of the extras."""
    home = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip("install", "--ignore-installed", requirement, python=home / "bin/python")
    for name in EXTRAS:
        (packages / f"{name}.py").write_text("raise SystemExit('an extra was imported')")
    # conda-forge's Python lacks this name.
    (packages / "conda.pth").write_text("import _socket; vars(_socket).pop('TCP_NOTSENT_LOWAT', 0)")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    for name in ("cli.py", "journal.py", "client.py", "secrets.py"):
        (elsewhere / name).write_text("raise SystemExit('the wrong module was imported')")
    where = "import tidelog.cli; print(tidelog.cli.__file__)"
    assert run(home / "bin/python", "-P", "-c", where, cwd=elsewhere).startswith(str(packages))
    assert run(home / "bin/tidelog", "--version") == f"tidelog {VERSION}\n"
    assert "ok the alarm arrived first" in run(home / "bin/tidelog", "demo", cwd=elsewhere)


def test_wheel_holds_every_source_file_and_its_demo_runs(tmp_path, checkout):
    pip("wheel", checkout, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob(f"tidelog-{VERSION}-*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"tidelog/{path}" for path in source_files()} | {"pytest_tidelog.py"}
    install_and_run_demo(tmp_path, wheel)


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_demo_runs_when_installed_from_a_git_url(tmp_path, checkout):
    git = "git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Import")
    install_and_run_demo(tmp_path, f"git+{checkout.as_uri()}")


def test_imports_point_down_the_layout():
    for path in source_files():
        if path.suffix != ".py" or len(path.parts) == 1:
            continue
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
                pair = path.parts[0], node.module.partition(".")[0]
                assert LAYERS.index(pair[0]) < LAYERS.index(pair[1]), path
                assert pair not in STRANGERS, path
