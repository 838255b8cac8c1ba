"""Keys on every route and every way in, other sites' pages, TLS, and whom the server talks to."""

import json
import re
import shutil
import ssl
import subprocess

import grpc
import httpx
import numpy as np
import psutil
import pytest
from tritonclient.grpc import service_pb2

from opserve.runtime.core.errors import ForbiddenError
from opserve.runtime.runtime import RuntimeSettings
from opserve.service.access import Access, Need
from opserve.service.settings import Settings
from tests import models
from tests.e2e.safety.wire import ask, chunked, connect, message
from tests.harness import Server, error, free_port, request

API_KEY, ADMIN_KEY, WRONG_KEY = "user-7f3a91", "admin-c04be2", "wrong-55d1e8"
SMALL = json.dumps(request({"x": np.float32([[1]])})).encode()

# Written from the documented table, not from the server's routes. M is a model, with or without a version.
OPEN = """GET /v2/health/live, GET /v2/health/ready, GET M/ready, GET /, GET /docs, GET /openapi.json,
    GET /static/index.html"""
FOR_USERS = """POST M/infer, POST /v2/reformat, GET /v2, GET /v2/, GET /v2/models, GET M, GET M/config,
    GET M/stats, GET /v2/models/stats, GET /metrics, GET M/profile, GET M/plan, GET M/graph, GET /v2/devices,
    GET M/batching, GET M/example, POST /v2/repository/index, GET M/task, GET /v2/models/{name}/traffic,
    GET /v1/models, GET /v1/models/{name}, POST /v1/models/{name}:predict, POST /v1/embeddings,
    POST /v1/models/{name}/versions/{version}:predict, POST /v1/rerank, POST /v2/rerank, GET M/tuning"""
FOR_ADMINS = """PUT M, DELETE M, PUT M/example, PATCH M/batching, POST M/profile, GET M/export,
    POST M/weights, POST M/quantize, POST M/adapt, PUT M/state, GET M/state, GET M/state/{sequence_id},
    DELETE M/state/{sequence_id}, PUT /v2/pipelines/{name}, DELETE /v2/pipelines/{name},
    POST /v2/repository/models/{name}/load, POST /v2/repository/models/{name}/unload,
    PATCH M/task, PATCH /v2/models/{name}/traffic, PATCH M/tuning, POST M/tuning"""
ROUTES = {
    (method, re.sub("^M", model, path)): level
    for level, routes in enumerate([OPEN, FOR_USERS, FOR_ADMINS])
    for method, path in map(str.split, routes.split(","))
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
}
GRPC_LEVELS = {
    **dict.fromkeys(["ServerLive", "ServerReady", "ModelReady"], 0),
    **dict.fromkeys(["ServerMetadata", "ModelMetadata", "ModelConfig", "ModelStatistics"], 1),
    **dict.fromkeys(["ModelInfer", "ModelStreamInfer", "RepositoryIndex"], 1),
    **dict.fromkeys(["RepositoryModelLoad", "RepositoryModelUnload"], 2),
}
# The highest level that each Authorization header opens.
CALLERS = {
    None: 0,
    f"Bearer {WRONG_KEY}": 0,
    f"Bearer {API_KEY[:-1]}": 0,
    f"Basic {ADMIN_KEY}": 0,
    "Bearer": 0,
    f"Bearer {API_KEY}": 1,
    f"bearer  {ADMIN_KEY}": 2,
}


def refusal_for(needed, opened):
    return None if opened >= needed else 403 if opened else 401


@pytest.fixture(scope="module")
def keyed():
    options = "--api-key", API_KEY, "--http-workers", 2, "--access-log", "--grpc-port", (port := free_port())
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    env = {"OPSERVE_ADMIN_KEY": ADMIN_KEY, "OPSERVE_ALLOWED_HOSTS": "models.test"}
    with Server(*options, env=env, headers=headers) as server:
        server.grpc_address = f"127.0.0.1:{port}"
        server.upload("plus", models.plus(1))
        yield server


def walk(wire, headers, framing=message):
    """The status of each route. Only an inference names a real model, so that nothing is changed."""
    statuses = {}
    for method, path in ROUTES:
        concrete = path.format(name="plus" if path.endswith("/infer") else "absent", version=1, sequence_id=1)
        statuses[method, path] = wire.ask(
            framing(method, concrete, SMALL * (method != "GET"), headers)
        ).status
    return statuses


def test_the_table_covers_every_route(keyed):
    paths = keyed.json("/openapi.json")["paths"]
    assert {(method.upper(), path) for path in paths for method in paths[path]} <= ROUTES.keys()


@pytest.mark.parametrize("process", ["supervisor", "follower"])
@pytest.mark.parametrize("framing", [message, chunked])
def test_every_route_follows_the_table(keyed, process, framing):
    with connect(keyed, process) as wire:
        # The strongest key goes first: what it opened must not stay open for the next caller.
        for authorization, opened in reversed(CALLERS.items()):
            statuses = walk(wire, {"Authorization": authorization} if authorization else {}, framing)
            refusals = {route: status if status in (401, 403) else None for route, status in statuses.items()}
            assert refusals == {route: refusal_for(needed, opened) for route, needed in ROUTES.items()}
            assert max(statuses.values()) < 500
            assert statuses["POST", "/v2/models/{name}/infer"] == (200 if opened else 401)


def grpc_code(channel, method, authorization):
    call = channel.stream_stream(f"/inference.GRPCInferenceService/{method}")
    try:
        list(
            call(
                iter([b""]), metadata=[("authorization", authorization)] if authorization else [], timeout=30
            )
        )
    except grpc.RpcError as failure:
        return failure.code()
    return grpc.StatusCode.OK


def test_every_grpc_method_follows_the_table(keyed):
    statuses = {grpc.StatusCode.UNAUTHENTICATED: 401, grpc.StatusCode.PERMISSION_DENIED: 403}
    with grpc.insecure_channel(keyed.grpc_address) as channel:
        for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name:
            for authorization, opened in CALLERS.items():
                code = grpc_code(channel, method, authorization)
                if method in GRPC_LEVELS:
                    assert statuses.get(code) == refusal_for(GRPC_LEVELS[method], opened), method
                else:
                    assert code in (grpc.StatusCode.UNIMPLEMENTED, *statuses), method


def test_keys_are_neither_logged_nor_shown(keyed):
    replies = [keyed.get(path).text for path in ("/metrics", "/v2", "/v2/devices", "/openapi.json")]
    for key in (API_KEY, ADMIN_KEY, WRONG_KEY):
        headers = {"Authorization": f"Bearer {key}"}
        for body in (SMALL, b"{"):
            replies.append(str(ask(keyed, message("POST", "/v2/models/plus/infer", body, headers))))
        replies.append(
            str(ask(keyed, message("DELETE", "/v2/models/absent", b"", headers | {"bad name": 1})))
        )
    assert "status=400" in keyed.log
    assert not re.search(f"{API_KEY}|{ADMIN_KEY}|{WRONG_KEY}", keyed.log + "".join(replies))


def test_the_api_key_alone_also_guards_changes():
    with Server("--api-key", API_KEY) as server, connect(server) as wire:
        assert {route for route, status in walk(wire, {}).items() if status != 401} == {
            route for route, level in ROUTES.items() if level == 0
        }
        assert not {401, 403} & set(walk(wire, {"Authorization": f"Bearer {API_KEY}"}).values())


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "models.test"])
def test_without_keys_changes_need_loopback(host):
    """Asked of the check itself, since a test has no business listening beyond loopback."""
    access = Access(Settings(runtime=RuntimeSettings(store="unused"), host=host))
    access.check(Need.API, {"host": "any-service-name:8000"})
    with pytest.raises(ForbiddenError, match="--admin-key"):
        access.check(Need.ADMIN, {"host": "localhost"})
    with pytest.raises(ForbiddenError, match="--allowed-hosts"):
        access.check(Need.API, {"host": "rebound.test", "user-agent": "Mozilla/5.0"})


@pytest.mark.parametrize("process", ["supervisor", "follower"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.test"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "http://localhost.other.test"},
        {"Origin": "http://["},
        {"Host": "rebound.test", "Origin": "http://rebound.test"},
        {"Host": "127.0.0.1.rebound.test"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
    ],
    ids=str,
)
def test_another_sites_page_gets_nowhere(strict, process, headers):
    with connect(strict, process) as wire:
        refused = {route for route, status in walk(wire, headers).items() if status == 403}
        preflight = wire.ask(message("OPTIONS", "/v2/models/plus", b"", headers))
    assert refused == {route for route, level in ROUTES.items() if level}
    assert not any(name.startswith("access-control") for name in preflight.headers)


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.1", "[::1]:9", "LOCALHOST", "models.test:443"])
def test_the_servers_own_page_is_let_in(keyed, host):
    assert keyed.get("/v2/models", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200
    assert "--allowed-hosts" in error(keyed.get("/v2/models", headers={"Host": "other.test"}), 403)


def test_by_default_it_listens_on_loopback_and_calls_nobody(plain):
    plain.infer("plus", {"x": np.float32([[1]])})
    supervisor = psutil.Process(plain.process.pid)
    sockets = set()
    for process in (supervisor, *supervisor.children(recursive=True)):
        try:
            sockets |= {tuple(each.laddr) for each in process.net_connections("inet")}
        except psutil.NoSuchProcess:
            continue
    assert sockets == {("127.0.0.1", plain.port)}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command to make a certificate")
def test_tls(tmp_path):
    cert, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-addext", names, "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    options = "--tls-cert", cert, "--tls-key", key, "--grpc-port", port, "--http-workers", 2
    with Server(*options, scheme="https", verify=ssl.create_default_context(cafile=cert)) as server:
        server.upload("plus", models.plus(1))
        for width in [2] * 8 + [400_000]:
            server.get("/v2/models", headers={"Connection": "close"}).raise_for_status()
            x = np.ones((1, width), np.float32)
            np.testing.assert_array_equal(server.infer("plus", {"x": x})["y"], x + 1)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://{server.address}/v2/health/live", trust_env=False)
        with grpc.secure_channel(
            f"127.0.0.1:{port}", grpc.ssl_channel_credentials(cert.read_bytes())
        ) as channel:
            assert grpc_code(channel, "ServerLive", None) == grpc.StatusCode.OK
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            assert grpc_code(channel, "ServerLive", None) == grpc.StatusCode.UNAVAILABLE
        assert "Traceback" not in server.log
