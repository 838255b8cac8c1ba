"""Models as real converters and optimizers write them."""

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import assets
from opserve.runtime.graphs.proof import prove
from tests.runtime.graphs.proof.oracle import (
    assert_holds,
    assert_merges,
    assert_pads,
    parse,
    requests_for,
    runner,
    text_request,
)


def estimators():
    from sklearn import cluster, decomposition, ensemble, impute, linear_model, naive_bayes, neighbors, svm
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import Normalizer, PolynomialFeatures, StandardScaler

    return [
        make_pipeline(impute.SimpleImputer(), StandardScaler(), linear_model.LogisticRegression()),
        make_pipeline(PolynomialFeatures(), Normalizer(), decomposition.PCA(2), linear_model.Ridge()),
        ensemble.RandomForestClassifier(3),
        ensemble.GradientBoostingRegressor(n_estimators=3),
        ensemble.AdaBoostClassifier(n_estimators=3),
        ensemble.IsolationForest(n_estimators=2),
        svm.SVC(),
        svm.SVR(),
        naive_bayes.GaussianNB(),
        neighbors.KNeighborsClassifier(3),
        cluster.KMeans(2),
        MLPClassifier(4, max_iter=5),
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classes", [2, 3])
def test_scikit_learn_estimators_merge(classes):
    from skl2onnx import to_onnx

    features = np.random.default_rng(0).normal(size=(30, 4)).astype("f")
    for estimator in estimators():
        estimator.fit(features, np.arange(30) % classes)
        model = to_onnx(estimator, features[:1], target_opset={"": 18, "ai.onnx.ml": 3})
        plan = prove(model)
        assert plan.independent, (estimator, plan.reason)
        assert set(plan.output_axes.values()) == {0}
        assert_holds(model, plan)


def test_a_pipeline_with_a_string_column_merges():
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

    table = np.array([["red", 1.0], ["blue", 2.0], ["green", 4.0], ["red", 3.0]], object)
    columns = make_column_transformer(
        (OneHotEncoder(), [0]), (OrdinalEncoder(), [0]), (StandardScaler(), [1])
    )
    pipeline = make_pipeline(columns, LogisticRegression()).fit(table, ["a", "b", "a", "b"])
    types = [("colour", StringTensorType([None, 1])), ("size", FloatTensorType([None, 1]))]
    model = convert_sklearn(pipeline, initial_types=types)
    plan = prove(model)
    assert plan.independent, plan.reason
    requests = [{"colour": part[:, :1], "size": part[:, 1:].astype("f")} for part in (table[:1], table[1:])]
    assert_merges(runner(model), plan, requests)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_static_quantization_merges(form, tmp_path):
    from onnxruntime import quantization

    model = parse(
        "(float[N, 2, 6, 6] x) => (float[N, 3] y)",
        """c = Conv<pads = [1, 1, 1, 1]>(x, kernel) s = Sigmoid(c) a = Add(s, x) j = Concat<axis = 1>(a, x)
        p = AveragePool<kernel_shape = [2, 2]>(j) g = GlobalAveragePool(p) f = Flatten(g)
        m = MatMul(f, square) h = Gemm(m, w, b) y = Softmax(h)""",
        kernel=(2, 2, 3, 3),
        square=(4, 4),
        w=(4, 3),
        b=(3,),
    )
    samples = iter(requests_for(model, prove(model)))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    path = tmp_path / "quantized.onnx"
    unsigned = quantization.QuantType.QUInt8
    form = quantization.QuantFormat[form]
    quantization.quantize_static(model, path, Reader(), form, per_channel=True, activation_type=unsigned)
    quantized = onnx.load(path)
    plan = prove(quantized)
    assert plan.independent, plan.reason
    assert_holds(quantized, plan)


def check_encoder(path):
    model = onnx.load(path, load_external_data=False)
    plan, run, request = prove(model), runner(path), text_request(model)
    assert plan.independent, plan.reason
    assert_merges(run, plan, [request, text_request(model, rows=1)])
    assert plan.padding.output_axes == {"last_hidden_state": 1}
    assert_pads(run, plan.padding, request)
    return {node.op_type for node in model.graph.node}


@pytest.mark.slow
def test_minilm_merges_and_pads():
    check_encoder(assets.minilm())


@pytest.mark.slow
def test_minilm_merges_and_pads_after_the_engines_fusions(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(str(assets.minilm()), options, providers=["CPUExecutionProvider"])
    assert "BiasGelu" in check_encoder(tmp_path / "fused.onnx")


@pytest.mark.slow
def test_dynamically_quantized_minilm_is_refused():
    plan = prove(onnx.load(assets.minilm_int8(), load_external_data=False))
    assert not plan.independent
    assert "(DynamicQuantizeLinear)" in plan.reason
    assert plan.output_axes == {"last_hidden_state": 0}


@pytest.mark.slow
@pytest.mark.parametrize("asset", [assets.ocr_classifier, assets.resnet18])
def test_image_models_merge(asset):
    model = onnx.load(asset(), load_external_data=False)
    plan = prove(model)
    assert plan.independent, plan.reason
    assert_holds(model, plan, runner(asset()), other=64)


@pytest.mark.slow
def test_a_voice_detectors_state_has_its_rows_on_the_second_axis():
    """The axes must be right whether they are proved or, behind branches on sizes, only guessed."""
    model = onnx.load(assets.silero_vad())
    plan = prove(model)
    assert plan.input_axes == {"input": 0, "state": 1, "sr": None}, plan.reason
    requests = [request | {"sr": np.array(16000)} for request in requests_for(model, plan, other=576)]
    assert_merges(runner(model), plan, requests)
