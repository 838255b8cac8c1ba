"""Text models load and answer alike on hosts with and without the en_US locale."""

import numpy as np
import onnx
import skl2onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import TfidfVectorizer

from opserve.runtime.core.device import Device
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.graphs.variants.quantize import quantize
from tests import models
from tests.harness import error

TEXTS = ["CAFÉ Crème ÉCOLE école", "ЖИЗНЬ и Жизнь", "ÜBER die Straße ÅNGSTRÖM", "ΑΘΉΝΑ 東京 VIỆT Nam ŁÓDŹ"]
LOWER = 'StringNormalizer<case_change_action = "LOWER"{}>'


def lowering(locale=None):
    node = LOWER.format(f', locale = "{locale}"' if locale else "")
    return models.parse(f"(string[N] x) => (string[N] y) {{ y = {node}(x) }}")


def lowered(server, name, *texts):
    return server.infer(name, {"x": np.array(texts, object)})["y"].tolist()


def test_tf_idf_answers_as_scikit_learn_does(server, name):
    vectorizer = TfidfVectorizer().fit(TEXTS)
    # By default the converter's tokenizer knows ASCII words only.
    options = {"tokenexp": r"[\p{L}\p{N}_]{2,}"}
    inputs = [("x", StringTensorType([None]))]
    server.upload(name, skl2onnx.to_onnx(vectorizer, initial_types=inputs, options=options))
    texts = [*TEXTS, "école ÉCOLE жизнь łódź"]
    (actual,) = server.infer(name, {"x": np.array(texts, object)}).values()
    np.testing.assert_allclose(actual, vectorizer.transform(texts).toarray(), atol=1e-6)


def test_plans_profiles_and_variants_work(server, name):
    model = models.parse(
        "(string[N] x, float[N] a) => (string[N] y, float[N] b) "
        f"{{ y = {LOWER.format('')}(x) b = Add(a, w) }}",
        w=np.float32([1]),
    )
    server.upload(name, model)
    assert "StringNormalizer" in {task["op_type"] for task in server.json(f"/v2/models/{name}/plan")["tasks"]}
    assert "StringNormalizer" in server.post(f"/v2/models/{name}/profile").text
    adapted = server.post(f"/v2/models/{name}/adapt", json={"inputs": {"a": {"scale": 2}}})
    assert adapted.status_code == 200, adapted.text
    answer = server.infer(name, {"x": np.array(["ÉTÉ"], object), "a": np.float32([3])})
    assert (answer["y"].tolist(), answer["b"].tolist()) == (["été"], [7])


def test_a_text_model_can_be_quantized(tmp_path):
    model = models.parse(
        f"(string[N] t, float[N, 8] x) => (string[N] u, float[N, 8] y) "
        f"{{ u = {LOWER.format('')}(t) y = MatMul(x, w) }}",
        w=models.floats(8, 8),
    )
    onnx.save(model, tmp_path / "model.onnx")
    samples = [[Tensor.of("t", np.array(["É"], object)), Tensor.of("x", models.floats(1, 8))]] * 2
    report = quantize(tmp_path / "model.onnx", samples, 0.1, Device(), tmp_path / "int8.onnx")
    assert report.quantized_nodes == 1 and report.output_errors["u"] == 0


def test_subgraphs_and_functions_are_reached(server, name):
    model = models.parse(
        f"""(string[N] x) => (string[N] y) {{ size = Size(x) go = Cast<to = 9>(size) y = If(go) <
            then_branch = a () => (string[N] t) {{ t = local.lower<where = "de_DE.UTF-8">(x) }},
            else_branch = b () => (string[N] e) {{ e = {LOWER.format("")}(x) }}> }}"""
    )
    model.opset_import.add(domain="local", version=1)
    body = f"lower<where>(a) => (b) {{ b = {LOWER.format(', locale: string = @where')}(a) }}"
    model.functions.append(onnx.parser.parse_function(f'<domain: "local", opset_import: ["" : 18]> {body}'))
    server.upload(name, model)
    assert lowered(server, name, *TEXTS) == [text.lower() for text in TEXTS]


def test_the_c_locale_still_changes_only_ascii(server, name):
    server.upload(name, lowering("C"))
    assert lowered(server, name, "CAFÉ") == ["cafÉ"]


def test_turkish_is_never_lowered_by_other_rules(server, name):
    reply = server.put(f"/v2/models/{name}", content=lowering("tr_TR.UTF-8").SerializeToString())
    if reply.status_code == 200:  # This host has the locale.
        assert lowered(server, name, "I") == ["\N{LATIN SMALL LETTER DOTLESS I}"]
    else:
        assert "tr_TR.UTF-8" in error(reply, 400) and "install" in reply.text
