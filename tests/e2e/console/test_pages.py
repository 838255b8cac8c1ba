"""The console and the API page, in a real browser."""

import json

import numpy as np
import onnx
import pytest

from tests import models
from tests.e2e.console.steps import answer, editor, expect, open_tab, pick, press, send
from tests.harness import Server, request

MARKUP = """<img src=x onerror="window.hacked=1"> &amp; #?%'"""


def test_a_model_from_upload_to_deletion(visit):
    with Server() as server:
        page = visit(server.url, refusals=[400])
        expect(page.locator("h1")).to_have_text("No models yet")
        expect(page.locator(".device")).to_contain_text("Ready")

        pick(page, "notes.onnx", b"<html>")
        expect(page.locator("#upload-status")).to_contain_text("HTML")
        press(page, "Cancel")
        pick(page, "tiny.onnx", models.mlp().SerializeToString())
        expect(page.locator("h1")).to_have_text("tiny")

        press(page, "Measure now")
        expect(page.locator(".toolbar")).to_contain_text("20 measured runs")
        rows = page.locator(".ops tbody tr")
        assert {row.locator("td").first.inner_text() for row in rows.all()} == {"MatMul", "Tanh"}
        widths = [bar.bounding_box()["width"] for bar in rows.locator(".bar i").all()]
        assert widths[0] > 100 and widths[0] >= widths[1] > 0
        expect(page.locator(".nodes tbody tr")).to_have_count(3)
        with page.expect_download() as download:
            press(page, "Download trace")
        assert any(each["ph"] == "X" for each in json.loads(download.value.path().read_text())["traceEvents"])

        open_tab(page, "Graph")
        expect(page.locator(".graph svg")).to_contain_text("Tanh")
        expect(page.locator(".graph svg")).to_contain_text("mean of 20 measured")

        open_tab(page, "Try it")
        inputs = {"x": models.floats(1, 4)}
        send(page, inputs)
        shown = json.loads(page.locator(".output pre").inner_text())
        np.testing.assert_allclose(shown, models.reference(models.mlp(), inputs)["y"][0], atol=1e-5)
        expect(page.locator(".stages dt")).to_have_text(
            ["decode", "queue", "run", "encode", "other", "total"]
        )
        times = [text.split() for text in page.locator(".stages dd + dd").all_inner_texts()]
        *stages, total = (float(value) * {"s": 1, "ms": 1e-3, "µs": 1e-6}[unit] for value, unit in times)
        assert sum(stages) == pytest.approx(total, rel=0.02)
        send(page, {"x": models.floats(1, 5)})
        expect(page.get_by_role("alert")).to_contain_text("shape")

        open_tab(page, "Batching")
        expect(page.locator(".verdict")).to_contain_text("Requests are merged")
        page.get_by_label("Mode").and_(page.locator("select")).select_option("off")
        page.get_by_label("Largest batch").fill("7")
        page.get_by_label("Longest wait").fill("1.5")
        press(page, "Apply")
        expect(page.locator(".verdict")).to_contain_text("Requests are not mergedMode is off")
        wanted = {"mode": "off", "max_batch_size": 7, "max_queue_delay_ms": 1.5}
        assert wanted.items() <= server.batching("tiny").items()
        expect(page.locator(".tile", has_text="Answered").locator("strong")).to_have_text("1")

        press(page, "Delete")
        answer(page, "Delete")
        expect(page.locator("h1")).to_have_text("No models yet")
        assert server.json("/v2/models") == {"models": []}


@pytest.mark.slow
def test_a_dropped_file_becomes_a_version_to_compare(visit, server, name):
    server.upload(name, models.plus(1))
    page = visit(server.url, f"#model={name}")
    expect(page.locator("h1")).to_have_text(name)
    page.evaluate(
        """([name, bytes]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }""",
        [f"{name}.onnx", list(models.mlp().SerializeToString())],
    )
    press(page, "Upload")
    answer(page, "Promote anyway")
    expect(page.get_by_label("Version", exact=True)).to_have_value("2")
    expect(page.get_by_label("Compare with")).to_have_value("")
    page.get_by_label("Compare with").select_option("1")
    press(page, "Measure now")
    expect(page.locator(".comparison tr", has_text="Tanh")).to_contain_text("new")
    expect(page.locator(".comparison tr", has_text="Add")).to_contain_text("0.00")
    for version, rows in ((1, 3), (2, 1)):
        server.infer(f"{name}/versions/{version}", {"x": models.floats(rows, 4)})
    press(page, "Live samples")
    expect(page.locator(".comparison")).to_contain_text("this version ran x[1, 4], but", timeout=30_000)


@pytest.mark.slow
def test_large_examples_and_values_that_json_lacks(visit, server, name):
    graph = """(float[1, 600000] x, int64[1] n, string[2] s) => (float[1, 600000] y, int64[1] m, string[2] t)
        { y = Sqrt(x) m = Identity(n) t = Identity(s) }"""
    server.upload(name, models.parse(graph))
    words = ['],"data":[', "\\"]
    example = {"x": -abs(models.floats(1, 600_000)) - 1, "n": np.array([2**53 + 1]), "s": np.array(words)}
    assert server.put(f"/v2/models/{name}/example", json=request(example)).status_code == 200
    page = visit(server.url, f"#model={name}&tab=request")
    send(page)
    assert len(editor(page).input_value()) < 1000
    expect(page.locator(".output").first).to_contain_text("600,000 not finite")
    roots, integers, strings = page.locator(".output pre").all_inner_texts()
    assert roots.startswith("[NaN, NaN")
    assert (json.loads(integers), json.loads(strings)) == ([2**53 + 1], words)


def test_names_are_only_ever_text(visit, tmp_path):
    model = models.mlp()
    node = model.graph.node[1].name = f"</title></svg><script>window.hacked=1</script>{MARKUP}"
    model.graph.input[0].name = model.graph.node[0].input[0] = MARKUP
    model.graph.output[0].name = model.graph.node[2].output[0] = f"y{MARKUP}"
    onnx.save(model, tmp_path / f"{MARKUP}.onnx")
    (tmp_path / "<b>broken.onnx").write_text("<html>")
    (tmp_path / "other" / "v1").mkdir(parents=True)
    onnx.save(model, tmp_path / "other" / "v1" / "model.onnx")
    with Server(tmp_path) as server:
        assert any(not each["version"] for each in server.post("/v2/repository/index").json())
        page = visit(server.url)
        page.set_viewport_size({"width": 360, "height": 700})

        def assert_harmless():
            assert page.locator("body script, b, img:not([src$='icon.svg'])").count() == 0
            assert page.evaluate("window.hacked") is None
            assert page.evaluate("document.documentElement.scrollWidth") == 360

        expect(page.locator("#models a")).to_have_count(2)
        page.locator("#models a", has_text="<b>broken").click()
        expect(page.get_by_role("alert")).to_contain_text("HTML")
        assert_harmless()
        page.locator("#models a", has_text="onerror").click()
        expect(page.locator("h1")).to_have_text(MARKUP)
        press(page, "Measure now")
        expect(page.locator(".nodes")).to_contain_text(node)
        assert_harmless()
        open_tab(page, "Graph")
        expect(page.locator(".graph svg")).to_contain_text(node)
        assert_harmless()
        open_tab(page, "Try it")
        send(page)
        expect(page.locator(".output code")).to_have_text(f"y{MARKUP}")
        assert_harmless()
        page.close()


@pytest.mark.slow
def test_keys_are_asked_for_and_stay_in_the_tab(visit):
    def enter(page, reason, key):
        expect(page.locator("#key-dialog[open]")).to_contain_text(reason)
        page.locator("#key").fill(key)
        press(page, "Use key")

    with Server("--demo", "--api-key", "reader", "--admin-key", "owner") as server:
        page = visit(server.url, "#model=demo&tab=batching", refusals=[401, 403, 404])
        enter(page, "A key is needed", "guess")
        enter(page, "The key is wrong", "reader")
        page.get_by_label("Largest batch").fill("3")
        press(page, "Apply")
        enter(page, "needs the admin key", "owner")
        expect(page.locator("form.card")).to_contain_text("Applied")
        stored = server.get("/v2/models/demo/batching", headers={"authorization": "Bearer reader"})
        assert stored.json()["max_batch_size"] == 3

        press(page, "Key")
        enter(page, "An empty key", "onwer")
        expect(page.locator("#key-dialog[open]")).to_contain_text("The key is wrong.")
        press(page, "Cancel")
        assert page.evaluate("Object.values(sessionStorage)") == ["owner"]

        page.reload()
        expect(page.get_by_label("Largest batch")).to_have_value("3")
        assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
        other = visit(server.url, refusals=[401, 403, 404])
        press(other, "Cancel")
        expect(other.locator("h1")).to_have_text("This server is locked")
        press(other, "Enter a key")
        enter(other, "An empty key", "reader")
        open_tab(other, "Batching")
        other.get_by_label("Largest batch").fill("4")
        press(other, "Apply")
        enter(other, "needs the admin key", "onwer")
        expect(other.locator("#key-dialog[open]")).to_contain_text("The key is wrong")
        press(other, "Cancel")
        expect(other.get_by_role("alert")).to_have_text("The key is wrong")
        assert other.evaluate("Object.values(sessionStorage)") == ["reader"]
        press(other, "Key")
        enter(other, "An empty key", "owner")
        expect(other.get_by_role("alert")).to_have_count(0)
        other.close()
        page.close()


@pytest.mark.slow
def test_under_a_path_prefix(visit, server, name):
    server.upload(name, models.mlp())
    visit.context.route("**/*", lambda route: route.continue_(url=route.request.url.replace("/team/a/", "/")))
    page = visit(f"{server.url}/team/a", f"#model={name}&tab=request")
    send(page)
    expect(page.locator(".output code")).to_have_text("y")


def test_the_api_page_needs_no_other_origin(visit, server):
    page = visit(server.url, "docs")
    page.get_by_text("/v2/health/live").click()
    expect(page.get_by_role("button", name="Try it out")).to_be_visible()
