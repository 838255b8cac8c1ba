"""KServe's Python clients, with the v2 protocol."""

from pathlib import Path

import pytest

from tests.kserve_environment import run_with_kserve


@pytest.mark.slow
def test_rest_and_grpc(served):
    answers = run_with_kserve(Path(__file__).with_name("kserve_caller.py"), served.url, served.grpc_address)
    replies = [["asked", "plain", "y", [2, 2], [2, 3, 4, 5]], ["asked", "text", "y", [2, 1], ["日本語", "a"]]]
    expected = {"health": [True, True], "ready": [True, False], "replies": replies * 2}
    assert answers == [expected, expected]
