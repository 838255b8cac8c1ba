import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.harness", "tests.models")


@pytest.fixture(scope="session")
def server():
    """A server with default settings, shared by tests that each upload under names of their own."""
    from tests.harness import Server

    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def two_devices():
    from tests.harness import Server

    with Server("--devices", "cpu:0,cpu:1") as running:
        yield running


@pytest.fixture
def name(request):
    """A model name that no other test uses."""
    return "".join(each if each.isalnum() else "_" for each in request.node.name)[-100:].strip("_")


def pytest_make_parametrize_id(val, argname):
    """Archives and gzip data hold the time, and parallel workers must all see the same test names."""
    return argname if isinstance(val, bytes) else None
