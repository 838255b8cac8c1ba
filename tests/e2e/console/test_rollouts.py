"""The Rollout and Tuning tabs."""

import numpy as np
import pytest

from tests import models
from tests.e2e.console.steps import answer, expect, pick, press
from tests.harness import eventually


def shares(server, name):
    return {
        version: share
        for version, share in server.json(f"/v2/models/{name}/traffic")["shares"].items()
        if share
    }


def row(page, version):
    return page.locator(".versions tr", has_text=f"Version {version}")


@pytest.mark.slow
def test_hold_shadow_share_promote_and_roll_back(visit, server, name):
    server.upload(name, models.plus(1))
    page = visit(server.url, f"#model={name}")
    expect(page.locator("h1")).to_have_text(name)
    file = {"name": f"{name}.onnx", "mimeType": "", "buffer": models.plus(2).SerializeToString()}
    page.set_input_files("#file", file)
    page.get_by_label("Hold: serve it only").check()
    press(page, "Upload")
    expect(row(page, 2)).to_contain_text("0.0%")
    assert shares(server, name) == {"1": 1}

    page.get_by_label("Percent of requests").fill("100")
    press(page, "Shadow")
    expect(page.locator(".shadow")).to_contain_text("Version 2 also runs 100%")

    def is_compared():
        assert server.infer(name, {"x": np.full((1, 2), 3, np.float32)})["y"].tolist() == [[4, 4]]
        return server.json(f"/v2/models/{name}/traffic")["comparison"]["requests"]

    eventually(is_compared)
    expect(page.locator(".shadow .tile", has_text="Error").locator("strong")).to_have_text("0.25")

    page.get_by_label("Percent of requests").fill("10")
    press(page, "Share")
    expect(row(page, 2)).to_contain_text("10.0%")
    assert shares(server, name) == pytest.approx({"1": 0.9, "2": 0.1})
    row(page, 2).get_by_role("button", name="Promote").click()
    expect(row(page, 2).get_by_role("button", name="Serving")).to_be_focused()
    expect(page.locator(".shadow")).to_contain_text("No version is shadowed")
    assert shares(server, name) == {"2": 1}
    press(page, "Roll back")
    expect(row(page, 1)).to_contain_text("100.0%")
    assert shares(server, name) == {"1": 1}
    press(page, "Follow the newest")
    expect(row(page, 2)).to_contain_text("100.0%")
    assert server.json(f"/v2/models/{name}/traffic")["weights"] is None


def test_another_interface_and_a_needed_version_take_a_question(visit, server, name):
    server.upload(name, models.mlp())
    page = visit(server.url, f"#model={name}", refusals=[409, 404])
    expect(page.locator("h1")).to_have_text(name)
    pick(page, f"{name}.onnx", models.mlp(width=8).SerializeToString())
    expect(page.locator("#question-dialog")).to_contain_text("Input 'x' was FP32 [-1, 4]")
    assert shares(server, name) == {"1": 1}
    answer(page, "Cancel")
    expect(row(page, 2)).to_contain_text("is now FP32 [-1, 8]")
    assert shares(server, name) == {"1": 1}
    press(page, "Promote")
    answer(page, "Promote anyway")
    expect(row(page, 2)).to_contain_text("100.0%")

    press(page, "Delete")
    answer(page, "Delete")
    expect(page.locator("#question-dialog[open]")).to_contain_text("Version 2 is still needed")
    expect(page.locator("#question-dialog")).not_to_contain_text("force")
    answer(page, "Delete anyway")
    expect(page.get_by_label("Version", exact=True)).to_have_value("1")
    assert [each["version"] for each in server.json("/v2/models")["models"] if each["name"] == name] == ["1"]


@pytest.mark.slow
def test_a_search_lists_its_candidates(visit, server, name):
    server.upload(name, models.mlp(width=64))
    page = visit(server.url, f"#model={name}&tab=tuning")
    expect(page.locator(".candidates tr", has_text="serving").first).to_contain_text("original")
    page.get_by_label("Tolerance").fill("0.05")
    press(page, "Apply")
    expect(page.locator("form.card")).to_contain_text("Applied")
    for seed in range(40):
        server.infer(name, {"x": models.floats(2, 64, seed=seed)})
    with page.expect_response(lambda reply: reply.request.method == "POST", timeout=120_000):
        press(page, "Search now")
    report = server.json(f"/v2/models/{name}/tuning")
    assert report["tolerance"] == 0.05 and len(report["candidates"]) > 1
    expect(page.locator(".candidates code")).to_have_text([each["name"] for each in report["candidates"]])
    for each, shown in zip(report["candidates"], page.locator(".candidates tbody tr").all(), strict=True):
        expect(shown).to_contain_text(each["reason"], ignore_case=True)
        if each["speedup"]:
            expect(shown).to_contain_text(f"{each['speedup']:.2f}")
