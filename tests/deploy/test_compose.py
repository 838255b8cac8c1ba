import json
import re
import sys
from pathlib import Path

import pytest

from benchmarks.processes import ROOT, answers, free_ports, running
from opserve.runtime.runtime import RuntimeSettings
from tests.deploy.programs import DEPLOY, adder, client, run

pytestmark = pytest.mark.deploy
ALWAYS = {"keys", "opserve", "prometheus", "grafana"}


def services(*options):
    return json.loads(run("docker-compose", *options, "config", "--format=json", cwd=ROOT))["services"]


def make_keys(folder):
    folder.mkdir(exist_ok=True)
    printed = run(sys.executable, DEPLOY / "compose/keys.py", folder)
    keys = {file.parent.name: file.read_text() for file in folder.glob("*/key")}
    assert all(key in printed for key in keys.values())
    return keys


def test_profiles_add_traffic_and_the_gpu():
    assert services().keys() == ALWAYS
    assert services("--profile=traffic").keys() == ALWAYS | {"traffic"}
    assert services("--profile=gpu").keys() == ALWAYS | {"opserve-gpu"}


def test_the_gpu_server_takes_only_gpus():
    assert services("--profile=gpu")["opserve-gpu"]["environment"]["OPSERVE_DEVICES"] == "gpu"


def test_the_grace_period_outlasts_the_longest_run():
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", services()["opserve"]["stop_grace_period"]).groups(
        0
    )
    assert 60 * int(minutes) + int(seconds) >= RuntimeSettings(store="").run_timeout_seconds + 20


def test_ports_are_published_on_loopback_and_mounted_files_exist():
    everything = services("--profile=*").values()
    assert {port["host_ip"] for service in everything for port in service.get("ports", [])} == {"127.0.0.1"}
    binds = [mount for service in everything for mount in service["volumes"] if mount["type"] == "bind"]
    assert binds
    assert all(Path(mount["source"]).exists() and mount["read_only"] for mount in binds)


def test_keys_are_made_once_and_differ_between_installs(tmp_path):
    first, other = make_keys(tmp_path / "first"), make_keys(tmp_path / "other")
    assert make_keys(tmp_path / "first") == first
    assert len({*first.values(), *other.values()}) == 6


def test_the_servers_entrypoint_takes_the_generated_keys(tmp_path):
    keys = make_keys(tmp_path / "keys")
    *shell, script = services()["opserve"]["entrypoint"]
    script = script.replace("$$", "$").replace("/keys/", f"{tmp_path}/keys/")
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    env = {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "OPSERVE_PORT": str(port),
        "OPSERVE_STORE": str(tmp_path / "store"),
    }
    with running([*shell, script], answers(f"{url}/v2/health/ready"), env=env):
        for key, may_read, may_upload in [
            ("", False, False),
            (keys["api"], True, False),
            (keys["admin"], True, True),
        ]:
            with client(url, key) as http:
                assert http.get("/v2/models/demo").is_success == may_read
                assert http.put("/v2/models/adder", content=adder(1)).is_success == may_upload
