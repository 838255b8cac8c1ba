"""What a repository's configs say, as a client sees it."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.e2e.triton.support import ZERO, amount, entries, reason
from tests.harness import error, together
from tests.models import floats, gather


@pytest.mark.parametrize(
    ("model", "versions"),
    [
        ("unconfigured", [1, 2, 3]),
        ("latest", [3]),
        ("latest_two", [2, 3]),
        ("specific", [1, 3]),
        ("all", [1, 2, 3]),
    ],
)
def test_version_policies(served, model, versions):
    assert served.json(f"/v2/models/{model}")["versions"] == list(map(str, versions))
    assert amount(served, model) == 3
    answers = [amount(served, f"{model}/versions/{number}") for number in (1, 2, 3)]
    assert answers == [number if number in versions else None for number in (1, 2, 3)]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("corrupt", "not an ONNX model"),
        ("ragged", "input.allow_ragged_batch"),
        ("pytorch", "pytorch_libtorch"),
        ("no_labels", "animals.txt"),
        ("no_step", "'absent'"),
        ("cold", "model_warmup 'sample'"),
    ],
)
def test_a_broken_model_says_why_and_stops_no_other(served, repository, model, cause):
    (entry,) = entries(served, model).values()
    assert entry["state"] == "UNAVAILABLE" and cause in entry["reason"]
    assert str(repository) not in entry["reason"] and str(served.temporary) not in entry["reason"]
    assert cause in error(served.call(model, ZERO), 404)
    assert cause in error(served.post(f"/v2/repository/models/{model}/load"), 400)
    assert served.status("/v2/health/ready") == 200


def test_tuning_fields_are_logged(served):
    (line,) = [each for each in served.log.splitlines() if "'scores': ignoring" in each]
    assert "dynamic_batching.preferred_batch_size, instance_group.count, parameters" in line


def test_no_run_exceeds_the_batch_size(served):
    batching = served.batching("scores")
    assert (batching["max_batch_size"], batching["max_queue_delay_ms"], batching["merging"]) == (4, 0.1, True)
    requests = [floats(rows, 3, seed=rows) for rows in range(1, 12)]
    for given, answer in zip(
        requests, together(lambda x: served.infer("scores", {"x": x}), requests), strict=True
    ):
        np.testing.assert_array_equal(answer["y"], given)
    (statistics,) = served.json("/v2/models/scores/stats")["model_stats"]
    assert max(each["batch_size"] for each in statistics["batch_stats"]) == 4
    assert "[-1, 3]" in error(served.call("scores", {"x": floats(1, 5)}), 400)


def test_reshape_and_unlisted_outputs(served):
    described = served.json("/v2/models/reshaped")
    assert [each["shape"] for each in described["inputs"] + described["outputs"]] == [[-1, 4], [-1, 1]]
    answer = served.infer("reshaped", {"x": np.arange(8, dtype=np.float32).reshape(2, 4)})
    assert {name: each.tolist() for name, each in answer.items()} == {"y": [[6], [22]]}
    config = served.json("/v2/models/reshaped/config")
    assert config["input"][0]["reshape"] == {"shape": [2, 2]} and config["output"][0]["reshape"] == {
        "shape": []
    }


def test_an_input_of_one_value_a_row_is_also_taken_as_a_column(served, name):
    served.upload(name, gather())
    config = served.json(f"/v2/models/{name}/config")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1])
    assert served.infer(name, {"x": np.int64([[1], [0]])})["y"].tolist() == [[2, 3], [0, 1]]


def test_a_warm_up_runs_and_counts_as_no_request(served):
    assert not reason(served, "warmed")
    assert served.json("/v2/models/warmed/stats")["model_stats"][0]["inference_count"] == 0
    assert served.infer("warmed", {"x": np.int64([[1]])})["y"].tolist() == [[2, 3]]


def test_an_instance_group_without_its_device_falls_back_aloud(served):
    assert amount(served, "for_a_gpu") == 1
    assert "'for_a_gpu' version 1: no device matches its instance_group" in served.log


def test_ensembles_nest_in_any_order_of_loading(client):
    assert client.call("a_chain", ZERO).as_numpy("y").item() == 5
    assert client.get_model_metadata("a_chain")["platform"] == "ensemble"
    steps = client.config("a_chain")["ensemble_scheduling"]["step"]
    assert [(each["model_name"], int(each["model_version"])) for each in steps] == [
        ("b_chain", -1),
        ("plain", -1),
    ]


def test_implicit_state_and_control_inputs(client):
    def step(sequence, value, **flags):
        result = client.call("summing", {"x": ZERO["x"] + value}, sequence_id=sequence, **flags)
        assert result.as_numpy("after") is None
        return result.as_numpy("y").item(), result.as_numpy("told")[0].tolist()

    assert [each["name"] for each in client.get_model_metadata("summing")["inputs"]] == ["x"]
    assert "dynamic_batching" not in client.config("summing")
    assert step(7, 1, sequence_start=True) == (101, [11, 0, 1, 7])
    assert step(8, 20, sequence_start=True) == (120, [11, 0, 1, 8])
    assert step(7, 2) == (103, [10, 0, 1, 7])
    assert step(7, 3, sequence_end=True) == (106, [10, 1, 1, 7])
    with pytest.raises(InferenceServerException, match="sequence_start"):
        step(7, 1)
    with pytest.raises(InferenceServerException, match="sequence_id"):
        client.call("summing", ZERO)
