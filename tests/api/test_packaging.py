"""Each way to install opserve gives one package, which works beside a user's own `service` and `runtime`."""

import os
import shutil
import site
import subprocess
import sys
import zipfile

import pytest

from tests.api.scripts import EXAMPLES, run_script, write_ranker
from tests.harness import ROOT, Server

pytestmark = pytest.mark.slow

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*command, cwd=None):
    return subprocess.check_output(command, cwd=cwd, env=ENVIRONMENT, text=True)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository with the working tree in its one commit, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("source") / "opserve"
    unwanted = shutil.ignore_patterns(".git", ".venv", ".*cache", "__pycache__", ".hypothesis")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=unwanted)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *arguments)
    return copy


def build(checkout, folder, *options):
    """Without options, `build` makes the sdist and then the wheel from it."""
    run(sys.executable, "-m", "build", *options, "--outdir", folder, checkout)
    (wheel,) = folder.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = run("git", "ls-files", "opserve/*.py", "opserve/py.typed", "runtime", "service", cwd=checkout)
    assert packed == {"opserve/" + name.removeprefix("opserve/") for name in tracked.split()}
    return wheel


def install(folder, *requirement):
    """Returns the `bin` of a new environment, which borrows this one's libraries but not its opserve."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(*PIP, "--python", folder / "bin/python", "install", "--no-deps", "--no-compile", *requirement)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "zz_libraries.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin"


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "editable"])
def test_an_installation_works_in_a_users_project(checkout, tmp_path, way):
    requirement = {
        "wheel": lambda: [build(checkout, tmp_path / "dist", "--wheel")],
        "sdist": lambda: [build(checkout, tmp_path / "dist")],
        "git": lambda: [f"git+file://{checkout}"],
        "editable": lambda: ["--editable", checkout],
    }[way]()
    python = install(tmp_path / "env", *requirement) / "python"
    opserve = python.with_name("opserve")

    names = "runtime", "service", "tests", "benchmarks"
    probe = f"from importlib.util import find_spec\nfor name in {names}: print(find_spec(name))"
    found = run(python, "-c", probe, cwd=tmp_path)
    assert str(tmp_path.parent) not in found and found.split()[:2] == ["None", "None"]
    home = run(python, "-c", "import opserve; print(opserve.__file__)", cwd=tmp_path)
    assert home.startswith(str(checkout if way == "editable" else tmp_path / "env"))

    project = tmp_path / "project"
    (project / "service").mkdir(parents=True)
    for name in ("service.py", "runtime.py", "service/__init__.py"):
        (project / name).write_text("raise SystemExit('a module of the user was imported')")
    write_ranker(project)
    assert (
        run_script(project, EXAMPLES[0], python, ENVIRONMENT) == "{'y': array([[2.5, 3. ]], dtype=float32)}\n"
    )
    for command in ([opserve], [python, "-m", "opserve"]):
        assert run(*command, "--version", cwd=project).startswith("opserve ")

    if way == "wheel":
        with Server(command=["env", "-u", "PYTHONPATH", "-C", str(project), str(opserve)]) as server:
            assert [server.status(path) for path in ("/", "/docs")] == [200, 200]
        check_types(python, project)


MISUSE = """
import opserve

other = opserve.Runtime(stor="x")  # type: ignore[call-arg]
other.add("ranker", 3)  # type: ignore[arg-type]
opserve.Runtim  # type: ignore[attr-defined]
other.infer("ranker", {"ids": [[1, 2]], "scale": 0.5, "text": ["a"], "mixed": [[1.5, 2]]})["y"].argmax()
"""


def check_types(python, project):
    """Strict mypy also reports an `ignore` that is not needed, so each misuse must be noticed."""
    pytest.importorskip("mypy", reason="checking the types needs the 'lint' extra")
    (project / "typed.py").write_text("\n".join([*EXAMPLES, MISUSE]))
    command = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "typed.py"]
    checked = subprocess.run(command, cwd=project, env=ENVIRONMENT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
