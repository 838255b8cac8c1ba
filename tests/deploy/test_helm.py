"""Installs the chart on a real API server. There is no kubelet, so no pod starts."""

import base64
import ssl
from contextlib import ExitStack

import pytest
import yaml

from benchmarks.processes import answers, free_ports, running
from opserve.runtime.runtime import RuntimeSettings
from tests.deploy.programs import DEPLOY, client, program, run
from tests.harness import Server, eventually

pytestmark = pytest.mark.deploy
CHART = DEPLOY / "helm/opserve"
TOKEN = "token-for-the-test-cluster"
NAMESPACE = "namespaces/restricted"
CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ServingRuntime": "serving.kserve.io/v1alpha1",
}
VALUES = {
    "plain": [],
    "shared-volume": [
        "replicas=3",
        "store.volume.accessMode=ReadWriteMany",
        "service.sessionAffinity=ClientIP,tmpOnNode=true",
    ],
    "everything": [
        "store.s3.url=s3://models/opserve,store.s3.endpoint=http://s3:8333,store.s3.existingSecret=s3",
        "keys.existingSecret=keys,grpc.enabled=true,autoscaling.enabled=true,kserve.enabled=true,gpu.count=2",
        "monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboards=true",
        "monitoring.labels.release=monitoring,nodeSelector.pool=gpu,tolerations[0].operator=Exists",
        "args={--run-timeout,5},env[0].name=TZ,env[0].value=UTC,image.pullSecrets[0].name=registry",
    ],
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    etcd, peer, api = free_ports(3)
    etcd, peer, url = f"http://127.0.0.1:{etcd}", f"http://127.0.0.1:{peer}", f"https://127.0.0.1:{api}"
    key, certificate = folder / "key", folder / "certificate"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        certificate,
        *subject,
    )
    (folder / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
    etcd_options = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd,
        "advertise-client-urls": etcd,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    api_options = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": api,
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens",
        "service-account-issuer": url,
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        # No controller runs that would make the default service account.
        "disable-admission-plugins": "ServiceAccount",
    }
    with ExitStack() as started:
        for name, options, probe in [
            ("etcd", etcd_options, f"{etcd}/health"),
            ("kube-apiserver", api_options, url),
        ]:
            command = [program(name), *(f"--{option}={value}" for option, value in options.items())]
            started.enter_context(running(command, answers(probe, any_status=True), start_seconds=60))
        http = started.enter_context(
            client(url, TOKEN, verify=ssl.create_default_context(cafile=certificate))
        )
        assert eventually(lambda: http.get("/readyz").is_success)
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        http.post(
            "/api/v1/namespaces", json={"metadata": {"name": "restricted", "labels": labels}}
        ).raise_for_status()
        for kind, api_version in CUSTOM_KINDS.items():
            define_without_schema(http, kind, api_version)
        connection = [f"--kube-apiserver={url}", f"--kube-token={TOKEN}", f"--kube-ca-file={certificate}"]
        yield http, lambda *arguments: helm(folder, *arguments, *connection, "--namespace=restricted")


def helm(home, *arguments):
    # An environment of its own, so that the user's cluster is never reached.
    return run("helm", *arguments, env={"HOME": str(home), "KUBECONFIG": str(home / "none")})


def define_without_schema(http, kind, api_version):
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    http.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition).raise_for_status()
    assert eventually(lambda: http.get(f"/apis/{api_version}/{plural}").is_success)


def settings(release):
    return [f"--set={value}" for value in VALUES[release]]


def rendered(home, release, *more):
    documents = yaml.safe_load_all(helm(home, "template", release, CHART, *settings(release), *more))
    return {document["kind"]: document for document in documents if document}


def admit(http, spec):
    pod = {"metadata": {"name": "probe"}, "spec": spec}
    return http.post(f"/api/v1/{NAMESPACE}/pods?dryRun=All&fieldValidation=Strict", json=pod)


@pytest.mark.parametrize("release", VALUES)
def test_the_chart_installs_and_its_pod_is_admitted_as_restricted(cluster, release):
    http, connected_helm = cluster
    connected_helm("install", release, CHART, *settings(release))
    spec = http.get(f"/apis/apps/v1/{NAMESPACE}/deployments/{release}-opserve").json()["spec"]["template"][
        "spec"
    ]
    assert (reply := admit(http, spec)).status_code == 201, reply.text

    del spec["containers"][0]["securityContext"]
    assert "violates PodSecurity" in admit(http, spec).text


def test_the_kserve_runtime_is_admitted_as_a_restricted_pod(cluster, tmp_path):
    spec = rendered(tmp_path, "everything")["ServingRuntime"]["spec"]
    reply = admit(cluster[0], {field: spec[field] for field in ("containers", "volumes", "imagePullSecrets")})
    assert reply.status_code == 201, reply.text
    assert reply.json()["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"


def test_generated_keys_survive_an_upgrade(cluster):
    http, connected_helm = cluster
    keys = []
    for drain_seconds in (5, 6):
        connected_helm("upgrade", "--install", "opserve", CHART, f"--set=drainSeconds={drain_seconds}")
        keys.append(http.get(f"/api/v1/{NAMESPACE}/secrets/opserve").json()["data"])
    assert keys[0] == keys[1]
    assert len({base64.b64decode(key) for key in keys[0].values()}) == 2


def test_the_chart_carries_the_dashboards_and_alerts(tmp_path):
    objects = rendered(tmp_path, "everything")
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())
    files = {f"opserve-{file.name}": file.read_text() for file in DEPLOY.glob("grafana/dashboards/*.json")}
    assert objects["ConfigMap"]["data"] == files
    assert objects["ServiceMonitor"]["metadata"]["labels"]["release"] == "monitoring"


def test_replicas_without_a_shared_store_are_refused(tmp_path):
    with pytest.raises(RuntimeError, match="Replicas need a shared store"):
        helm(tmp_path, "template", CHART, "--set=replicas=2")


def test_the_server_takes_the_pods_arguments_and_answers_its_probes(tmp_path):
    (container,) = rendered(tmp_path, "plain")["Deployment"]["spec"]["template"]["spec"]["containers"]
    command, *options = container["args"]
    env = {entry["name"]: entry["name"].lower() for entry in container["env"]}
    assert command == "serve"
    with Server(*options, f"--store={tmp_path}/store", "--drain-seconds=0", env=env) as server:
        # The kubelet sends no key.
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.status(container[probe]["httpGet"]["path"]) == 200
        assert server.status("/metrics") == 401


def deployment(home, *values, release="shared-volume"):
    return rendered(home, release, *(f"--set={each}" for each in values))["Deployment"]["spec"]


def container_of(spec):
    return spec["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("values", "drain_and_run_seconds"),
    [
        ("drainSeconds=10", 10 + RuntimeSettings(store="").run_timeout_seconds),
        ("drainSeconds=3,args={--run-timeout,300}", 303),
        ("drainSeconds=0,args={--run-timeout=5,--demo,--run-timeout=90.5}", 91),
        ("drainSeconds=0,env[0].name=OPSERVE_RUN_TIMEOUT,env[0].value=200", 200),
    ],
)
def test_the_grace_period_outlasts_the_drain_and_the_longest_run(tmp_path, values, drain_and_run_seconds):
    pod = deployment(tmp_path, values)["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == drain_and_run_seconds + 20


def test_a_pod_whose_models_all_failed_is_unready_but_not_restarted(tmp_path):
    container = container_of(deployment(tmp_path))
    (tmp_path / "broken.onnx").write_bytes(b"not a model")
    with Server(tmp_path / "broken.onnx", wait=False) as server:
        assert eventually(lambda: server.status(container["startupProbe"]["httpGet"]["path"]) == 200, 120)
        assert eventually(lambda: "failed" in server.get("/v2/health/ready").text)
        statuses = [
            server.status(container[probe]["httpGet"]["path"])
            for probe in ("startupProbe", "livenessProbe", "readinessProbe")
        ]
    assert statuses == [200, 200, 503]


@pytest.mark.parametrize("gpus", ["gpu.count=2", r"resources.limits.nvidia\.com/gpu=1"])
def test_a_gpu_pod_does_not_start_on_its_cpu(tmp_path, gpus):
    _, *options = container_of(deployment(tmp_path, gpus))["args"]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OPSERVE_DEVICES": "auto"}
    with Server(*options, f"--store={tmp_path}/store", env=hidden, wait=False) as server:
        assert server.process.wait(120) == 1
        assert "no GPU is visible" in server.log


def test_devices_that_the_user_names_win(tmp_path):
    by_variable = "env[0].name=OPSERVE_DEVICES,env[0].value=tensorrt:0"
    assert "--devices=gpu" not in container_of(deployment(tmp_path, "gpu.count=1", by_variable))["args"]
    assert "--devices=gpu" not in container_of(deployment(tmp_path))["args"]
    by_argument = container_of(deployment(tmp_path, "gpu.count=1", "args={--devices=cpu}"))["args"]
    with Server(*by_argument[1:], f"--store={tmp_path}/store", "--drain-seconds=0") as server:
        assert [each["name"] for each in server.devices()] == ["cpu"]


@pytest.mark.parametrize(
    ("values", "may_be_missing"), [("gpu.count=0", 0), ("gpu.count=1", 1), ("gpu.count=1,gpu.spare=true", 0)]
)
def test_an_upgrade_needs_no_spare_gpu(tmp_path, values, may_be_missing):
    assert deployment(tmp_path, values)["strategy"]["rollingUpdate"]["maxUnavailable"] == may_be_missing


def test_no_volume_has_a_limit_that_evicts_the_pod(tmp_path):
    for release in VALUES:
        assert "sizeLimit:" not in yaml.safe_dump(rendered(tmp_path, release))
    spec = deployment(tmp_path, "tmpSize=3Gi,tmpStorageClass=fast", release="plain")
    claim = spec["template"]["spec"]["volumes"][0]["ephemeral"]["volumeClaimTemplate"]["spec"]
    assert (claim["resources"]["requests"]["storage"], claim["storageClassName"]) == ("3Gi", "fast")
