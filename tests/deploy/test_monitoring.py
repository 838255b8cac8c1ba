"""A real Prometheus scrapes a server under the Compose file's traffic and answers every query we ship."""

import json
import re
import shutil
import sys
import threading
from contextlib import ExitStack, suppress

import pytest
import yaml

from benchmarks.processes import answers, free_ports, opserve, running
from tests.deploy.programs import DEPLOY, adder, call_adder, client, program, run
from tests.harness import eventually, request
from tests.models import floats, mlp

pytestmark = pytest.mark.deploy
KEY = "key-for-prometheus"
DASHBOARDS = DEPLOY / "grafana/dashboards"
ALERTS = [
    rule
    for group in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    for rule in group["rules"]
]
GPU_ONLY = re.compile("opserve_device_utilization_ratio|opserve_cpu_fallback_nodes")
# These series need a narrower build, which not every processor gains from. The tuning tests read them.
TUNED_ONLY = re.compile("opserve_build_(error|tolerance)_ratio")
VARIABLES = {"$model": ".*", "$device": ".*", "$__rate_interval": "1m", "$__range": "30m"}


def queries():
    for file in sorted(DASHBOARDS.glob("*.json")):
        dashboard = json.loads(file.read_text())
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
                yield f"{file.stem}: ${label}", f'{metric}{{{label}!=""}}'
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                labels = "".join(f" {label}" for label in re.findall(r"{{(\w+)}}", target["legendFormat"]))
                yield f"{file.stem}: {panel['title']} {target['refId']} by{labels}", target["expr"]
    for alert in ALERTS:
        yield alert["alert"], re.fullmatch(r"(.*) (?:==|>) [\d.]+", alert["expr"]).group(1)


def scrape_config(folder, url):
    """The shipped configuration, with this server's address and key in place of Compose's."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
    (job,) = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [url.removeprefix("http://")]}]
    job["authorization"]["credentials_file"] = str(folder / "key")
    shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yml"


def call_two_versions(url, stop):
    with client(url, KEY) as http:
        for version in (1, 2):
            http.put("/v2/models/adder", content=adder(version)).raise_for_status()
        for promote in ("true", "false"):
            http.put(f"/v2/models/scores?promote={promote}", content=mlp().SerializeToString())
        http.patch("/v2/models/scores/traffic", json={"shadow": {"version": 2}}).raise_for_status()
        http.post("/v2/models/adder/tuning", timeout=120).raise_for_status()
        while not stop.wait(0.05):
            http.post("/v2/models/scores/infer", json=request({"x": floats(1, 4)}))
            for version in (1, 2):
                call_adder(http, f"/v2/models/adder/versions/{version}")
            # Past its deadline before it can run, which gives the error panels a 504 to show.
            call_adder(http, "/v2/models/adder", timeout=1)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "key").write_text(KEY)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with ExitStack() as started:
        server = started.enter_context(opserve("--demo", "--api-key", KEY))
        command = [
            program("prometheus"),
            f"--config.file={scrape_config(folder, server.url)}",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
        ]
        started.enter_context(running(command, answers(f"http://{address}/-/ready")))
        traffic = [sys.executable, DEPLOY / "compose/traffic.py", server.url, folder / "key"]
        started.enter_context(running(traffic, lambda: True))
        stop = threading.Event()
        caller = threading.Thread(target=call_two_versions, args=(server.url, stop))
        caller.start()
        started.callback(caller.join)
        started.callback(stop.set)
        yield started.enter_context(client(f"http://{address}/api/v1"))


def series(prometheus, query):
    for variable, value in VARIABLES.items():
        query = query.replace(variable, value)
    reply = prometheus.get("/query", params={"query": query})
    assert reply.status_code == 200, reply.text
    return [one["metric"] for one in reply.json()["data"]["result"] if one["value"][1] not in ("NaN", "+Inf")]


def test_every_dashboard_and_alert_query_returns_data(prometheus):
    def without_data():
        empty = []
        for name, query in queries():
            legend_labels = set(name.partition(" by")[2].split())
            has_data = any(legend_labels <= labels.keys() for labels in series(prometheus, query))
            if not has_data and not (GPU_ONLY.search(query) or TUNED_ONLY.search(query)):
                empty.append(name)
        return empty

    with suppress(AssertionError):
        eventually(lambda: not without_data())
    assert without_data() == []
    assert eventually(lambda: series(prometheus, 'opserve_requests_total{model="demo", status="200"} > 0'))


def test_prometheus_evaluates_the_alerts(prometheus):
    def health():
        (group,) = prometheus.get("/rules").json()["data"]["groups"]
        return {rule["name"]: rule["health"] for rule in group["rules"]}

    assert eventually(lambda: health() == {alert["alert"]: "ok" for alert in ALERTS})


def test_each_alert_has_a_passing_unit_test():
    tests = DEPLOY / "prometheus/alerts.test.yml"
    run("promtool", "check", "config", "--syntax-only", DEPLOY / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", tests)
    cases = [case for test in yaml.safe_load(tests.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == {alert["alert"] for alert in ALERTS}


def test_the_dashboards_are_what_grafanas_sdk_generates(tmp_path):
    run(sys.executable, DEPLOY / "grafana/generate.py", tmp_path)
    generated, shipped = (
        {file.name: file.read_text() for file in f.iterdir()} for f in (tmp_path, DASHBOARDS)
    )
    assert generated == shipped
