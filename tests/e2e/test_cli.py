"""The real commands, against real servers."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from tests import models
from tests.harness import ROOT, Server, eventually, free_port, request

COMMAND = [sys.executable, "-m", "opserve"]


@pytest.fixture
def environment(tmp_path):
    """With a proxy that refuses connections, which no command may use for loopback."""
    (tmp_path / "tmp").mkdir()
    kept = {
        name: value for name, value in os.environ.items() if not re.match("OPSERVE_|.*_PROXY", name.upper())
    }
    proxies = dict.fromkeys(["http_proxy", "ALL_PROXY"], f"http://127.0.0.1:{free_port()}")
    return (
        kept | proxies | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "tmp"), "OPSERVE_DEVICES": "cpu"}
    )


@pytest.fixture
def opserve(tmp_path, environment, server):
    """Runs a command in `tmp_path`. Returns its output, or with `fails` its one line of error."""

    def run(*arguments, fails=False, **variables):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            cwd=tmp_path,
            env=environment | {"OPSERVE_PORT": str(server.port)} | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == int(fails), done.stderr
        assert re.fullmatch("opserve: .*\n" if fails else "", done.stderr), done.stderr
        return done.stderr if fails else done.stdout

    return run


def rows_of(output, pattern):
    return [line.split() for line in output.splitlines() if re.match(rf"\s*{pattern}", line)]


def wide_mlp():
    """Large enough for INT8 to be faster, and for its weights to go into an external file."""
    return models.parse(
        "(float[N, 1024] x) => (float[N, 1024] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }",
        w=models.floats(1024, 4096, seed=1) / 32,
        v=models.floats(4096, 1024, seed=2) / 64,
    )


def save_external(model, path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)


def test_version(opserve):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert opserve("--version") == f"opserve {version}\n"


def test_the_command_line_loads_nothing_heavy():
    code = "import sys, service.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"numpy", "onnx", "onnxruntime", "httpx", "fastapi", "rich.progress"} & set(loaded)


@pytest.mark.parametrize("form", ["file", "external", "folder"])
def test_push(opserve, server, tmp_path, name, form):
    path = tmp_path / name / f"{name}.onnx"
    save_external(models.mlp(), path)
    if form == "file":
        onnx.save(models.mlp(), path)
    if form == "folder":
        (path.parent / ".hidden.onnx").write_text("would make it two models")
    assert f"Serving '{name}' version 1" in opserve("push", path.parent if form == "folder" else path)
    inputs = {"x": models.floats(2, 4)}
    models.assert_close(server.infer(name, inputs), models.reference(models.mlp(), inputs))


@pytest.mark.slow
def test_mistakes_get_one_line(opserve, server, tmp_path, name):
    (tmp_path / "page.onnx").write_text("<html>")
    save_external(models.mlp(), tmp_path / "partial.onnx")
    (tmp_path / "w").unlink()
    server.upload(name, models.mlp())
    np.savez(tmp_path / "other.npz", a=[1.0], b=[2.0])
    np.savez(tmp_path / "pickled.npz", x=np.array([None]))
    for expected, arguments in {
        "No such file": ["push", "absent.onnx"],
        "HTML": ["push", "page.onnx"],
        "'w', which is not beside it": ["push", "partial.onnx"],
        "cannot name a model": ["push", "page.onnx", "--name", "a/b"],
        "holds no .onnx": ["push", "tmp"],
        "cannot reach": ["push", "page.onnx", "--port", free_port()],
        "not a URL": ["bench", name, "--url", "ftp://127.0.0.1"],
        "does not exist": ["profile", "absent.onnx"],
        r"\x1b[31m": ["profile", "\x1b[31m"],
        "cannot write": ["profile", name, "--trace", "absent/trace.json"],
        "--concurrency": ["bench", name, "--concurrency", "1,0"],
        "the model's inputs are ['x']": ["profile", name, "--request", "other.npz"],
        "numpy cannot read": ["quantize", name, "pickled.npz"],
    }.items():
        assert expected in opserve(*arguments, fails=True)


@pytest.mark.slow
def test_keys_and_addresses(opserve, tmp_path):
    onnx.save(wide_mlp(), tmp_path / "wide.onnx")
    with Server("--demo", "--api-key", "reader", "--admin-key", "owner") as locked:
        push = ["push", "wide.onnx", "--url", locked.url]
        assert "give --api-key or --admin-key" in opserve(*push, fails=True)
        assert "needs the admin key" in opserve(*push, "--api-key", "reader", fails=True)
        variables = {"OPSERVE_URL": locked.url, "OPSERVE_API_KEY": "reader", "OPSERVE_ADMIN_KEY": "owner\n"}
        assert "'kept' version 1" in opserve("push", "wide.onnx", "--name", "kept", **variables)
        bench = [
            "bench",
            "demo",
            "--seconds",
            0.02,
            "--concurrency",
            1,
            "--batch-size",
            1,
            "--api-key",
            "reader",
        ]
        assert "Requests/s" in opserve(*bench, "--port", locked.port, OPSERVE_URL=f"127.0.0.1:{free_port()}")


def test_profile_with_a_request_a_baseline_and_a_trace(opserve, server, tmp_path, name):
    model = models.mlp()
    model.graph.node[1].name = "[bold red]:smile:\x1b]0;title\x07[/]"
    for each in (models.plus(1), model, models.identity()):
        server.upload(name, each)
    (tmp_path / "five.json").write_text(json.dumps(request({"x": models.floats(5, 4)})))
    options = ["--request", "five.json", "--runs", 7, "--compare", 1, "--trace", "trace.json"]
    output = opserve("profile", f"{name}:2", *options)
    assert "mean of 7, batch size 5" in output
    assert [row[1] for row in rows_of(output, r"MatMul +\d +\d")] == ["2"]
    assert r"[bold red]:smile:\x1b]0;title\x07[/]" in output and "\x1b" not in output
    assert rows_of(output, "Tanh")[-1][-1] == "new" and rows_of(output, "Add")[0][-1] == "0.00x"
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["batch_rows"] for each in events if each["name"] == "run"] == [5] * 7


@pytest.mark.parametrize("encoding", [[], ["--json-tensors"]], ids=["binary", "json"])
def test_bench_counts_what_the_server_counts(opserve, server, name, encoding):
    server.upload(name, models.mlp())
    server.batching(name, mode="off")
    output = opserve(
        "bench", name, "--seconds", 0.1, "--concurrency", "1,4", "--batch-size", "1,3", *encoding
    )
    rows = rows_of(output, r"\d+ +\d")
    assert [(row[0], row[1], row[-1]) for row in rows] == [(b, c, f"{b}.0") for b in "13" for c in "14"]
    # Each combination lasts at least its 0.1 s, so the rates bound the requests from below.
    claimed = sum(float(row[2].replace(",", "")) * 0.1 for row in rows)
    assert 0 < claimed <= server.metric("opserve_requests_total", model=name)


def test_bench_leaves_out_sizes_that_the_model_refuses(opserve, server, name):
    graph = "(float[N, 2] x) => (float[2] y) { y = Reshape(x, shape) }"
    server.upload(name, models.parse(graph, shape=np.array([2])))
    output = opserve("bench", name, "--seconds", 0.02, "--concurrency", 1, "--batch-size", "1,3")
    assert len(rows_of(output, r"\d+ +\d")) == 1 and "Batch size 3 was left out" in output


@pytest.mark.slow
def test_bench_fails_when_requests_do(server, environment, name):
    server.upload(name, models.mlp())
    arguments = [
        "bench",
        name,
        "--url",
        server.url,
        "--seconds",
        "5",
        "--batch-size",
        "1",
        "--concurrency",
        "2",
    ]
    bench = subprocess.Popen([*COMMAND, *arguments], env=environment, stderr=subprocess.PIPE, text=True)
    eventually(lambda: server.metric("opserve_requests_total", model=name) > 10)
    server.delete(f"/v2/models/{name}")
    assert name in bench.communicate()[1] and bench.returncode == 1


def test_a_terminal_gets_a_progress_bar(server, environment, tmp_path, name):
    onnx.save(models.mlp(), path := tmp_path / "[red]\x1b]0;x.onnx")
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        command = [*COMMAND, "push", path, "--name", name, "--url", server.url]
        subprocess.run(command, env=environment | {"TERM": "xterm"}, stderr=terminal, check=True)
        assert rb"Uploading [red]\x1b]0;x.onnx" in screen.read(1 << 16)


@pytest.mark.slow
def test_files_get_a_private_server(opserve, server, tmp_path):
    onnx.save(models.mlp(), tmp_path / "new.onnx")
    onnx.save(models.mlp(rows=2), tmp_path / "fixed.onnx")
    output = opserve("profile", "new.onnx", "--compare", "fixed.onnx", "--devices", "cpu:0,cpu:1")
    assert "new.onnx on cpu:0" in output and "Against the baseline (batch size 2)" in output
    assert "Requests/s" in opserve("bench", "fixed.onnx", "--seconds", 0.05, OPSERVE_TLS_KEY="absent")
    assert "abacus" in opserve("bench", "new.onnx", "--devices", "abacus", fails=True)
    assert not list((tmp_path / "tmp").glob("opserve*"))


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_private_server_ends_with_its_command(environment, tmp_path, how):
    onnx.save(models.mlp(), path := tmp_path / "model.onnx")
    bench = psutil.Popen([*COMMAND, "bench", path, "--seconds", "100"], env=environment)
    try:
        eventually(lambda: len(bench.net_connections()) > 2, 60)
        started = bench.children(recursive=True)
    finally:
        bench.send_signal(how)
    assert bench.wait(60) and started
    eventually(lambda: not any(map(is_alive, started)))
    assert how == signal.SIGKILL or not list((tmp_path / "tmp").iterdir())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_close_to_float(answer, inputs):
    expected = models.reference(wide_mlp(), inputs)["y"]
    assert 0 < np.linalg.norm(answer["y"] - expected) / np.linalg.norm(expected) < 0.1


@pytest.mark.slow
def test_quantize_a_file(opserve, tmp_path):
    save_external(wide_mlp(), tmp_path / "source" / "wide.onnx")
    np.savez(tmp_path / "samples.npz", models.floats(32, 1024).astype(np.float64))
    command = ["quantize", "source/wide.onnx", "samples.npz", "--tolerance"]
    assert "above the tolerance" in opserve(*command, 1e-9, fails=True)
    assert "the model itself" in opserve(*command, 0.1, "--output", "source/wide.onnx", fails=True)
    assert not list(tmp_path.glob("wide.*"))
    assert "8 held out" in opserve(*command, 0.1)
    shutil.rmtree(tmp_path / "source")
    inputs = {"x": models.floats(3, 1024, seed=5)}
    assert_close_to_float(models.reference(tmp_path / "wide.int8.onnx", inputs), inputs)


@pytest.mark.slow
def test_quantize_a_served_model(opserve, server, tmp_path, name):
    server.upload(name, wide_mlp())
    files = [tmp_path / f"{seed}.json" for seed in range(8)]
    for seed, file in enumerate(files):
        file.write_text(json.dumps(request({"x": models.floats(1, 1024, seed=seed)})))
    np.save(tmp_path / "stack.npy", models.floats(8, 1, 1024, seed=9))
    options = ["--tolerance", 0.1, "--name", f"{name}8", "--output", "export.zip"]
    output = opserve("quantize", name, *files, "stack.npy", *options)
    assert f"Serving '{name}8' version 1" in output and "4 held out" in output
    opserve("push", "export.zip", "--name", f"{name}-again")
    inputs = {"x": models.floats(3, 1024, seed=20)}
    for served in (f"{name}8", f"{name}-again"):
        assert_close_to_float(server.infer(served, inputs), inputs)


def write_wheel(folder, name, module, source):
    stem = f"{name}-99.0"
    files = {
        f"{module}/__init__.py": source,
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 99.0\n"
        "Provides-Extra: cuda\nProvides-Extra: cudnn\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in [*files, record])
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_install_gpu(tmp_path, installer):
    """In a throwaway environment, with tiny wheels that overlap as the real ones do, and no index."""
    if installer == "uv" and not shutil.which("uv"):
        pytest.skip("there is no uv on PATH")
    wheels, libraries, python = tmp_path / "wheels", tmp_path / "libraries", tmp_path / "venv/bin/python"
    venv.create(tmp_path / "venv", with_pip=installer == "pip", symlinks=True)
    wheels.mkdir()
    libraries.mkdir()
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search(r"^(onnxruntime|pip|cuda)|-info$", each.name):
            (libraries / each.name).symlink_to(each)
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = [{str(wheels)!r}]\n")
    variables = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": f"{ROOT}:{libraries}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheels),
        "UV_CONFIG_FILE": str(tmp_path / "uv.toml"),
        "UV_CACHE_DIR": str(tmp_path / "cache"),
    }

    def run(*command):
        return subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)

    def provider_after(*options, fails=False):
        done = run(python, "-m", "opserve", "install-gpu", *options)
        assert done.returncode == int(fails), done.stderr
        return run(python, "-c", "import onnxruntime; print(*onnxruntime.get_available_providers())").stdout

    def install_cpu_build():
        tool = (
            [python, "-m", "pip", "install"] if installer == "pip" else ["uv", "pip", "install", "-p", python]
        )
        assert run(*tool, "onnxruntime").returncode == 0

    source = "get_available_providers = lambda: ['{}ExecutionProvider']"
    write_wheel(wheels, "onnxruntime", "onnxruntime", source.format("CPU"))
    write_wheel(wheels, "onnxruntime_gpu", "onnxruntime", source.format("CUDA"))
    install_cpu_build()
    assert "CPU" in provider_after(fails=True), "a failed download must remove nothing"
    write_wheel(wheels, "cuda_bindings", "cuda", "")
    assert "CPU" in provider_after("--dry-run")
    assert "CUDA" in provider_after()
    assert "CUDA" in provider_after()
    install_cpu_build()  # As an upgrade of opserve does.
    assert "CUDA" in provider_after()
