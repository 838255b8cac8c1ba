import pytest

from tests import models
from tests.harness import Server

pytest.register_assert_rewrite("tests.e2e.safety.wire")


@pytest.fixture(scope="session")
def plain():
    """Default settings, and one HTTP process, whose memory can therefore be watched."""
    with Server("--http-workers", 1) as server:
        server.upload("plus", models.plus(1))
        server.upload("text", models.identity("string", "[N]"))
        server.upload("whole", models.identity("int32"))
        yield server


@pytest.fixture(scope="session")
def strict():
    """Small limits, and two HTTP processes."""
    limits = "--max-request-bytes", "2MB", "--max-model-bytes", "3MB", "--client-timeout", 1
    with Server("--http-workers", 2, *limits) as server:
        server.upload("plus", models.plus(1))
        yield server
