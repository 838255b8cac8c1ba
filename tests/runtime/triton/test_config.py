"""Configs against signatures, without a server."""

import numpy as np
import pytest

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import TensorSpec
from opserve.runtime.triton import config as triton
from opserve.runtime.triton import schema
from opserve.runtime.triton.description import describe

DEVICES = ["cpu", "cuda:0", "cuda:1"]
MODEL = Model(
    key=1,
    name="m",
    version=1,
    inputs=(TensorSpec("x", "FP32", (-1, 3)), TensorSpec("bias", "FP32", (3,), optional=True)),
    outputs=(TensorSpec("y", "FP32", (-1, 3)), TensorSpec("z", "INT64", (-1,))),
    batched=True,
)
X, Y = (f'{{ name: "{name}" data_type: TYPE_FP32 dims: DIMS }}' for name in "xy")


@pytest.fixture
def read(tmp_path):
    def parsed(text):
        (tmp_path / "config.pbtxt").write_text(text)
        return schema.read(tmp_path / "config.pbtxt")

    return parsed


@pytest.fixture
def apply(read, tmp_path):
    def applied(text, model=MODEL):
        schema.check(config := read(text))
        return triton.apply(config, model, tmp_path, DEVICES)

    return applied


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('batch_input [{ target_name: "n" }]', "'batch_input'"),
        ("batch_output [{ }]", "'batch_output'"),
        ('cc_model_filenames { key: "7.5" value: "a" }', "'cc_model_filenames'"),
        ('input [{ name: "x" is_shape_tensor: true }]', "'input.is_shape_tensor'"),
        ('output [{ name: "y" is_non_linear_format_io: true }]', "'output.is_non_linear_format_io'"),
        ('model_operations { op_library_filename: "a.so" }', "'model_operations.op_library_filename'"),
        ('model_repository_agents { agents [{ name: "a" }] }', "'model_repository_agents.agents'"),
        ("model_transaction_policy { decoupled: true }", "'model_transaction_policy.decoupled'"),
        ("sequence_batching { iterative_sequence: true }", "'sequence_batching.iterative_sequence'"),
        ('backend: "python"', "backend is 'python'"),
        ("\nmax_batch: 3", '2:1 .*"max_batch"'),
        ("dynamic_batching {} sequence_batching {}", "sequence_batching"),
        ('input [{ name: "w" }]', "input 'w' is not one of the model's: x, bias"),
        ('input [{ name: "x" data_type: TYPE_INT8 }]', "is INT8, but the model's is FP32"),
        ('max_batch_size: 2 input [{ name: "x" dims: [-1, 3] }]', r"\[-1, -1, 3\]"),
        ('max_batch_size: 2 input [{ name: "x" dims: [4] reshape { shape: [3] } }]', "different sizes"),
        ('output [{ name: "y" label_filename: "../labels" }]', "within the model's folder"),
        ('sequence_batching { control_input [{ name: "w" control [{}] }] }', "names 'w'"),
        ('sequence_batching { control_input [{ name: "x" control [{ kind: 9 }] }] }', "unknown kind"),
        ('sequence_batching { state [{ input_name: "x" dims: [3] }] }', "needs a data_type"),
        ("sequence_batching { state [{ data_type: TYPE_FP32 dims: [99999, 99999] }] }", "too large"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(apply, text, named):
    with pytest.raises(InvalidError, match=named):
        apply(text)


def test_tuning_fields_are_returned_and_switched_off_features_pass(read):
    config = read("""
        model_transaction_policy { decoupled: false }
        input [{ name: "x" allow_ragged_batch: false }]
        optimization { graph { level: 1 } }
        response_cache { enable: true }
    """)
    assert schema.check(config) == ["optimization.graph.level", "response_cache.enable"]


@pytest.mark.parametrize(
    ("text", "max_batch_size", "dims"),
    [
        ("", 256, [3]),
        ("max_batch_size: 8", 8, [3]),
        (f"output {Y.replace('DIMS', '[3]')}", 256, [3]),
        (f"input {X.replace('DIMS', '[3]')}", 256, [3]),
        (f"output {Y.replace('DIMS', '[-1, 3]')}", 0, [-1, 3]),
        (f"input {X} output {Y}".replace("DIMS", "[-1, 3]"), 0, [-1, 3]),
    ],
)
def test_a_partial_config_is_completed(read, apply, text, max_batch_size, dims):
    described = describe(apply(text), read(text))
    assert described.max_batch_size == max_batch_size
    assert list(described.input[0].dims) == list(described.output[0].dims) == dims


def test_only_listed_tensors_show_and_in_the_order_listed(apply):
    model = apply('input [{ name: "x" format: FORMAT_NHWC }] output [{ name: "z" }, { name: "y" }]')
    assert [(each.name, each.layout) for each in model.inputs if not each.hidden] == [("x", "NHWC")]
    assert [each.name for each in model.outputs] == ["z", "y"]


@pytest.mark.parametrize(
    ("groups", "devices"),
    [
        ("{ kind: KIND_CPU }", ("cpu",)),
        ("{ kind: KIND_GPU }", ("cuda:0", "cuda:1")),
        ("{ gpus: [1] }, { kind: KIND_CPU }", ("cpu", "cuda:1")),
        ("{ count: 2 }", tuple(DEVICES)),
        ("{ kind: KIND_GPU gpus: [7] }", ()),
    ],
)
def test_instance_groups_choose_devices(apply, groups, devices):
    assert apply(f"instance_group [{groups}]").devices == devices


def test_warm_up_data(read, tmp_path):
    (sample,) = read("""model_warmup [{ batch_size: 2 inputs [
        { key: "random" value { data_type: TYPE_FP16 dims: [3] random_data: true } },
        { key: "text" value { data_type: TYPE_STRING dims: [1] zero_data: true } }
    ] }]""").model_warmup
    arrays = {each.name: each.array() for each in triton.warm_up(sample, True, tmp_path)}
    assert arrays["text"].tolist() == [[""], [""]]
    assert arrays["random"].dtype == np.float16 and len(np.unique(arrays["random"], axis=0)) == 2
