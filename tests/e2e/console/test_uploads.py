"""Uploads from the console: several files, folders, and cancelling."""

import onnx
import pytest

from tests import models
from tests.e2e.console.steps import after_a_poll, drop, expect, pick, press


def save_with_data(path, location):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(models.mlp(width=64), path, save_as_external_data=True, location=location, size_threshold=0)


def assert_serves_it(server, name):
    inputs = {"x": models.floats(2, 64)}
    models.assert_close(server.infer(name, inputs), models.reference(models.mlp(width=64), inputs))


def test_a_dropped_model_brings_its_data(visit, server, name, tmp_path):
    save_with_data(tmp_path / f"{name}.onnx", "a.data")
    page = visit(server.url)
    expect(page.locator("#connection")).to_have_text("Live")
    drop(page, tmp_path / "a.data", tmp_path / f"{name}.onnx")
    press(page, "Upload")
    expect(page.locator("h1")).to_have_text(name)
    assert_serves_it(server, name)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["dropped", "picked"])
def test_a_folder_is_one_model(visit, server, name, tmp_path, way):
    save_with_data(tmp_path / name / "onnx" / "model.onnx", f"{'weights' * 20}ü.data")
    # A browser lists a folder in portions of 100.
    for index in range(120):
        (tmp_path / name / f"note{index}.txt").write_text("x" * index)
    (tmp_path / name / ".git").mkdir()
    (tmp_path / name / ".git" / "old.onnx").write_text("not a model")
    page = visit(server.url)
    expect(page.locator("#connection")).to_have_text("Live")
    if way == "dropped":
        drop(page, tmp_path / name)
    else:
        page.set_input_files("#folder", tmp_path / name)
    expect(page.locator("#upload-file")).to_contain_text("122 files")
    press(page, "Upload")
    expect(page.locator("h1")).to_have_text(name)
    assert_serves_it(server, name)


@pytest.mark.slow
def test_cancel_stops_an_upload_or_says_that_it_is_too_late(visit, server, relay, name, tmp_path):
    server.upload(name, models.plus(1))
    page = visit(relay.url, f"#model={name}")
    expect(page.locator("h1")).to_have_text(name)

    with (large := tmp_path / f"{name}.onnx").open("wb") as file:
        file.truncate(200 << 20)
    relay.bodies.clear()
    page.set_input_files("#file", large)
    with page.expect_request(lambda sent: sent.method == "PUT"):
        press(page, "Upload")
    with page.expect_event("requestfailed"):
        press(page, "Cancel")
    relay.bodies.set()
    after_a_poll(page)
    expect(page.locator("dialog[open]")).to_have_count(0)
    assert server.json(f"/v2/models/{name}")["versions"] == ["1"]

    relay.replies.clear()
    pick(page, f"{name}.onnx", models.plus(2).SerializeToString())
    expect(page.locator("#upload-status")).to_contain_text("Checking and loading")
    press(page, "Cancel")
    expect(page.locator("#upload-dialog[open]")).to_contain_text("too late")
    relay.replies.set()
    expect(page.get_by_label("Version", exact=True)).to_have_value("2")
    expect(page.locator("dialog[open]")).to_have_count(0)
    traffic = server.json(f"/v2/models/{name}/traffic")
    assert (traffic["weights"], traffic["shares"]) == (None, {"2": 1})
