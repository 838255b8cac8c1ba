"""Builds the Dockerfile with buildah, which needs no daemon, on a Debian base made by debootstrap."""

import json
import shutil
import ssl
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks.processes import ROOT, answers, free_ports, running
from tests.deploy.programs import CACHE, adder, amount_added, call_adder, client, program, run

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]
KEY = "key-for-the-image"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buildah")
    yield ["--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def buildah(storage):
    return partial(run, "buildah", *storage)


@pytest.fixture(scope="module")
def container(buildah):
    base = buildah("from", "scratch").strip()
    buildah("add", base, CACHE / "base", "/")
    # pip in the build must reach the package index that pip on this machine reaches.
    buildah("add", base, Path(ssl.get_default_verify_paths().cafile or CERTIFICATES).resolve(), CERTIFICATES)
    if Path("/etc/pip.conf").exists():
        buildah("add", base, "/etc/pip.conf", "/etc/pip.conf")
    buildah("commit", "--rm", base, "localhost/base")
    options = [
        "--isolation=chroot",
        "--format=docker",
        "--pull-never",
        "--build-arg=BASE_IMAGE=localhost/base",
    ]
    buildah("build", *options, "--tag=localhost/opserve", ROOT)
    return buildah("from", "--pull-never", "localhost/opserve").strip()


@pytest.fixture(scope="module")
def root(buildah, container):
    return Path(buildah("mount", container).strip())


def test_the_environment_is_under_375_mb(root):
    assert int(run("du", "--summarize", "--block-size=1", root / "opt/opserve").split()[0]) < 375e6


def test_the_optional_parts_import(buildah, container):
    modules = "grpc_health, obstore, opentelemetry.sdk, onnxruntime.quantization"
    script = f"import opserve.service, {modules}; opserve.Runtime().close(); print('imported')"
    assert buildah("run", "--isolation=chroot", container, "python", "-c", script) == "imported\n"


def test_the_server_answers_without_root_and_writes_only_to_its_volumes(storage, buildah, container, root):
    config = json.loads(buildah("inspect", "--type=image", "localhost/opserve"))["Docker"]["config"]
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    settings = {"HOST": "127.0.0.1", "PORT": port, "API_KEY": KEY}
    inside = [
        "run",
        "--isolation=chroot",
        *(f"--env=OPSERVE_{k}={v}" for k, v in settings.items()),
        container,
    ]
    check_health = partial(buildah, *inside, *config["Healthcheck"]["Test"][1:])
    with pytest.raises(RuntimeError, match="ConnectionRefusedError"):
        check_health()

    started = time.time()
    serve = [program("buildah"), *storage, *inside, *config["Entrypoint"], *config["Cmd"], "--demo"]
    with running(serve, answers(f"{url}/v2/health/ready")), client(url, KEY) as http:
        check_health()
        http.put("/v2/models/adder", content=adder(7)).raise_for_status()
        assert amount_added(call_adder(http, "/v2/models/adder")) == 7
        assert all(http.get(path).is_success for path in ["/", "/docs", "/v2/models/demo"])

    written = run(
        "find", root, "-xdev", "-type", "f", "-newermt", f"@{started}", "-printf", "%U %P\n"
    ).splitlines()
    assert {line.split("/")[0] for line in written} - {"10001 tmp"} == {"10001 data"}
