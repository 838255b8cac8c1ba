"""Real models, called through KServe's v1 client, agree with transformers and scikit-learn."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks import hub_models
from tests.harness import Server
from tests.kserve_environment import run_with_kserve
from tests.pictures import saved_forms

pytestmark = pytest.mark.slow


def through_kserve(server, name, instances):
    return run_with_kserve(Path(__file__).with_name("kserve_v1_caller.py"), server.url, name, given=instances)


@pytest.mark.parametrize("repository", [hub_models.RESNET50, "google/vit-base-patch16-224"])
def test_image_classifiers(repository):
    transformers = pytest.importorskip("transformers", reason="needs the `exports` extra")
    from sklearn.datasets import load_sample_image

    exported = hub_models.exported(repository, "image-classifier")
    folder = hub_models.folder_of(repository, exported, "preprocessor_config.json")
    temple, flower = (
        saved_forms(Image.fromarray(load_sample_image(each))) for each in ("china.jpg", "flower.jpg")
    )
    files = [temple["jpeg"][0], flower["sideways jpeg"][0], flower["alpha"][0]]
    with Server(folder) as server:
        logits = through_kserve(
            server, folder.name, [{"b64": base64.b64encode(each).decode()} for each in files]
        )
        (best,) = server.post(f"/v1/models/{folder.name}:predict?top_k=5", content=files[1]).json()[
            "predictions"
        ]

    classifier = transformers.pipeline("image-classification", repository, device="cpu")
    pictures = [Image.open(io.BytesIO(each)) for each in files]
    for actual, picture in zip(logits, pictures, strict=True):
        expected = classifier.forward(classifier.preprocess(picture)).logits[0]
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    expected = classifier(pictures[1], top_k=5)
    assert best == [each | {"score": pytest.approx(each["score"], 1e-3)} for each in expected]


def test_a_scikit_learn_pipeline_with_a_string_column(server, name):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    cities, random = ["Oslo", "São Paulo", "東京"], np.random.default_rng(0)
    records = [
        {"age": random.uniform(18, 80) if n % 7 else None, "visits": n % 5, "city": cities[n % 3]}
        for n in range(200)
    ]
    table = np.array([[each["age"] or np.nan, each["visits"], each["city"]] for each in records], object)
    outcomes = ["leaves" if (each["age"] or 0) + 9 * len(each["city"]) > 90 else "stays" for each in records]
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), [0]),
        (StandardScaler(), [1]),
        (OneHotEncoder(), [2]),
    )
    pipeline = make_pipeline(columns, LogisticRegression()).fit(table, outcomes)
    types = {"age": FloatTensorType, "visits": Int64TensorType, "city": StringTensorType}
    server.upload(
        name, to_onnx(pipeline, initial_types=[(key, kind([None, 1])) for key, kind in types.items()])
    )

    predictions = through_kserve(server, name, [dict(reversed(each.items())) for each in records])
    probabilities = pipeline.predict_proba(table)
    assert [each["output_label"] for each in predictions] == pipeline.predict(table).tolist()
    np.testing.assert_allclose([each["output_probability"] for each in predictions], probabilities, atol=1e-5)
    best = server.post(f"/v1/models/{name}:predict?top_k=1", json={"instances": records[:1]}).json()
    expected = {"label": pipeline.predict(table)[0], "score": pytest.approx(probabilities[0].max(), 1e-4)}
    assert best == {"predictions": [[expected]]}
