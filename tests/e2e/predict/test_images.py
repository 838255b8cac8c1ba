"""`:predict` with pictures, on a model whose scores are its input's values."""

import base64
import io
import json
import zipfile

import numpy as np
import pytest

from tests import models
from tests.harness import error
from tests.pictures import file_of, noise

FLATTEN = models.parse(
    "(float[N,3,4,4] pixel_values) => (float[N,48] logits) { logits = Flatten(pixel_values) }"
)
IMAGE = {"size": {"shortest_edge": 6}, "crop_size": 4, "image_mean": [0.4, 0.5, 0.6], "image_std": 0.25}
PICTURES = [noise(30, 20, seed) for seed in range(2)]
FILES = [file_of(PICTURES[0], "PNG"), file_of(PICTURES[1], "WEBP", lossless=True)]


def logits_of(picture):
    pixels = np.asarray(picture.resize((9, 6), 2))[1:5, 2:6] / 255
    return ((pixels - [0.4, 0.5, 0.6]) / 0.25).transpose(2, 0, 1).ravel()


def encoded(*files):
    return {"instances": [{"b64": base64.b64encode(each).decode()} for each in files]}


def test_a_plain_model_takes_pictures_after_one_patch(server, name):
    server.upload(name, FLATTEN)
    url, task = f"/v1/models/{name}:predict", f"/v2/models/{name}/task"
    assert f"PATCH {task}" in error(server.post(url, content=FILES[0]), 400)
    assert "takes [4, 4]" in error(server.patch(task, json={"image": IMAGE | {"crop_size": 5}}), 400)
    assert server.patch(task, json={"image": IMAGE}).json()["image"] == IMAGE

    expected = [logits_of(each) for each in PICTURES]
    np.testing.assert_allclose(server.post(url, json=encoded(*FILES)).json()["predictions"], expected, 1e-6)
    np.testing.assert_allclose(server.post(url, content=FILES[1]).json()["predictions"], expected[1:], 1e-6)
    for text in (
        base64.encodebytes(FILES[0]),
        base64.urlsafe_b64encode(FILES[0]).rstrip(b"="),
        b"data:image/png;base64," + base64.b64encode(FILES[0]),
    ):
        reply = server.post(url, json={"instances": [{"b64": text.decode()}]})
        np.testing.assert_allclose(reply.json()["predictions"], expected[:1], 1e-6)
    # Tensors are still taken as they are.
    x = models.floats(1, 3, 4, 4)
    assert (server.infer(name, {"pixel_values": x})["logits"] == x.ravel()).all()
    assert (
        np.float32(server.post(url, json={"instances": x.tolist()}).json()["predictions"]) == x.ravel()
    ).all()

    assert "instance 1: the picture is damaged" in error(
        server.post(url, json=encoded(FILES[0], FILES[0][:99])), 400
    )
    assert "not valid base64" in error(server.post(url, json={"instances": [{"b64": "a?b!"}]}), 400)
    assert "JPEG, PNG or WebP" in error(server.post(url, content=file_of(PICTURES[0], "GIF")), 400)
    assert "1024 pictures" in error(server.post(url, json=encoded(*[b"x"] * 1025)), 413)


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_a_folder_gives_settings_labels_and_scores(server, name, problem_type):
    config = {
        "architectures": ["ResNetForImageClassification"],
        "id2label": {index: f"class {index}" for index in range(48)},
        "problem_type": problem_type,
    }
    processor = IMAGE | {"image_processor_type": "MobileNetV2ImageProcessor"}
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as folder:
        folder.writestr("model.onnx", FLATTEN.SerializeToString())
        folder.writestr("config.json", json.dumps(config))
        folder.writestr("preprocessor_config.json", json.dumps(processor))
    server.upload(name, archive.getvalue())

    predictions = server.post(f"/v1/models/{name}:predict?top_k=3", json=encoded(*FILES)).json()[
        "predictions"
    ]
    for prediction, picture in zip(predictions, PICTURES, strict=True):
        powers = np.exp(logits_of(picture))
        scores = powers / (1 + powers) if problem_type else powers / powers.sum()
        best = np.argsort(-scores, kind="stable")[:3]
        assert prediction == [
            {"label": f"class {each}", "score": pytest.approx(scores[each], 1e-5)} for each in best
        ]
