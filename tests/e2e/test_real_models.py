"""Published models give the same answers as onnxruntime called directly, while merging where they may."""

import numpy as np
import pytest
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import assets
from tests import models
from tests.e2e.test_batching import check_together
from tests.harness import eventually


@pytest.mark.slow
def test_minilm_merges_requests_of_mixed_lengths(server, name):
    server.upload(name, assets.minilm())
    assert {"merging": True, "padding": True}.items() <= server.batching(name).items()
    assert (
        check_together(
            server, name, assets.minilm(), [models.sentence(8 + seed, seed) for seed in range(12)], 1e-4
        )
        < 12
    )
    odd_masks = [[0] * 5, [1, 0, 1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0, 0, 0, 0], [1] * 8]
    check_together(
        server, name, assets.minilm(), [models.sentence(len(mask), 1, mask) for mask in odd_masks], 1e-4
    )


@pytest.mark.slow
def test_dynamically_quantized_minilm_never_merges(server, name):
    server.upload(name, assets.minilm_int8())
    assert "DynamicQuantizeLinear" in server.batching(name)["reason"]
    assert (
        check_together(server, name, assets.minilm_int8(), [models.sentence(12, seed) for seed in range(8)])
        == 8
    )


@pytest.mark.slow
def test_the_text_direction_classifier_merges(server, name):
    server.upload(name, assets.ocr_classifier())
    requests = [{"x": models.floats(1, 3, 48, 192, seed=seed)} for seed in range(8)]
    assert check_together(server, name, assets.ocr_classifier(), requests, 1e-4) < 8


def test_a_scikit_learn_pipeline_with_a_string_column_merges(server, name):
    random = np.random.default_rng(0)
    cities, sizes = random.choice(["Oslo", "Lima", "Pune"], (60, 1)).astype(object), models.floats(60, 1)
    columns = ColumnTransformer([("city", OneHotEncoder(), [0]), ("size", StandardScaler(), [1])])
    pipeline = make_pipeline(columns, LogisticRegression()).fit(
        np.hstack([cities, sizes]), (sizes[:, 0] > 0) ^ (cities[:, 0] == "Oslo")
    )
    types = [("city", StringTensorType([None, 1])), ("size", FloatTensorType([None, 1]))]
    exported = convert_sklearn(pipeline, initial_types=types, options={"zipmap": False})
    server.upload(name, exported)
    requests = [{"city": cities[at : at + 2], "size": sizes[at : at + 2]} for at in range(0, 20, 2)]
    server.infer(name, requests[0])  # Generated strings are no cities, so only a real request can confirm.
    eventually(lambda: server.batching(name)["merging"])
    assert check_together(server, name, exported, requests) < 10
