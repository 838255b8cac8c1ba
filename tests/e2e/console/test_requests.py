"""Try it with a text, a picture and a record."""

import json

import numpy as np
import pytest
from PIL import Image

from tests import models, pictures
from tests.e2e.console.steps import drop, expect, open_tab, press
from tests.e2e.text import folders

MARKUP = "<b>w1</b> &amp; w2"


def open_folder(visit, server, folder):
    page = visit(server.url)
    expect(page.locator("#connection")).to_have_text("Live")
    drop(page, folder)
    press(page, "Upload")
    expect(page.locator("h1")).to_have_text(folder.name)
    open_tab(page, "Try it")
    return page


def shown_prediction(page):
    press(page, "Send")
    return json.loads(page.locator(".output pre").inner_text())


@pytest.mark.slow
def test_a_dropped_folder_embeds_a_text(visit, server, name, tmp_path):
    stated = {
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "modules.json": folders.steps("Pooling", "Normalize"),
    }
    folder = folders.write(tmp_path / name, files=stated)
    for unneeded in ("model.safetensors", "onnx/model_int8.onnx"):
        (folder / unneeded).write_bytes(bytes(1 << 20))
    page = open_folder(visit, server, folder)
    expect(page.locator("#upload-file")).to_contain_text("(6 files)")
    page.get_by_label("Text", exact=True).fill("w3 w4\nw5")
    np.testing.assert_allclose(shown_prediction(page), folders.embeddings(["w3 w4 w5"], "mean")[0], atol=1e-4)


@pytest.mark.slow
def test_documents_are_ranked(visit, server, name, tmp_path):
    model, documents = folders.headed("logits", 1), [MARKUP, "w9 w8", "w20"]
    folder = folders.write(tmp_path / name, model, architectures=["BertForSequenceClassification"])
    page = open_folder(visit, server, folder)
    page.get_by_label("Query", exact=True).fill("w1")
    page.get_by_label("One on each line").fill("\n".join(documents) + "\n")
    press(page, "Send")
    logits = np.ravel(folders.outputs(model, [("w1", each) for each in documents]))
    expect(page.locator(".ranking dt")).to_have_text([documents[index] for index in np.argsort(-logits)])


@pytest.mark.slow
def test_a_text_is_classified(visit, server, name, tmp_path):
    model, labels = folders.headed("logits", 3), ["good", MARKUP, "bad"]
    config = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}
    page = open_folder(visit, server, folders.write(tmp_path / name, model, **config))
    page.get_by_label("Text", exact=True).fill("w3 w4")
    press(page, "Send")
    (logits,) = folders.outputs(model, ["w3 w4"])
    expect(page.locator(".ranking dt")).to_have_text([labels[index] for index in np.argsort(-logits)])


@pytest.mark.slow
def test_a_picture_is_classified(visit, server, name):
    graph = "(float[N, 3, 8, 8] x) => (float[N, 3] y) { means = GlobalAveragePool(x) y = Flatten(means) }"
    server.upload(name, models.parse(graph))
    image = {"size": {"height": 8, "width": 8}, "do_normalize": False}
    assert server.patch(f"/v2/models/{name}/task", json={"image": image}).status_code == 200
    page = visit(server.url, f"#model={name}&tab=request")
    file = pictures.file_of(Image.new("RGB", (30, 20), (0, 255, 51)), "PNG")
    page.get_by_label("JPEG, PNG").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": file})
    press(page, "Send")
    expect(page.locator(".ranking dt")).to_have_text(["1", "2", "0"])


def test_a_record_keeps_its_digits_and_its_text(visit, server, name):
    graph = """(float[N, 1] age, int64[N, 1] id, string[N, 1] city)
        => (bool[N, 1] lacks, int64[N, 1] same, string[N, 1] place)
        { lacks = IsNaN(age) same = Identity(id) place = Identity(city) }"""
    server.upload(name, models.parse(graph))
    page = visit(server.url, f"#model={name}&tab=request", refusals=[400])
    page.get_by_label("Send as").select_option("Record")
    page.get_by_label("BYTES").fill(MARKUP)
    page.get_by_label("INT64").fill("many")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("'id'")
    page.get_by_label("INT64").fill(f" {2**53 + 1} ")
    assert shown_prediction(page) == {"lacks": [True], "same": [2**53 + 1], "place": [MARKUP]}
