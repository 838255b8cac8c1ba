"""The console keeps what the user typed or focused, sends only what was changed, and marks what is stale."""

import json
import re
import signal

import numpy as np
import pytest

from tests import models
from tests.e2e.console.steps import after_a_poll, editor, expect, open_tab, press, send
from tests.harness import Server, eventually

DRAFT = '{"inputs": "half a thought'


def test_a_form_sends_only_what_was_changed(visit, server, name):
    server.upload(name, models.mlp())
    page = visit(server.url, f"#model={name}&tab=batching", refusals=[400])
    expect(page.locator(".verdict")).to_contain_text("Only equal shapes share a run")
    page.get_by_label("Longest wait").fill("2")
    server.batching(name, max_batch_size=9, max_queue_delay_ms=5)
    expect(page.get_by_label("Largest batch")).to_have_value("9")
    expect(page.get_by_label("Longest wait")).to_have_value("2")
    with page.expect_request(lambda sent: sent.method == "PATCH") as sent:
        page.get_by_label("Longest wait").press("Enter")
    assert sent.value.post_data_json == {"max_queue_delay_ms": 2}
    expect(page.locator("form.card")).to_contain_text("Applied")

    page.get_by_label("Largest batch").evaluate("input => input.removeAttribute('max')")
    page.get_by_label("Largest batch").fill("99999999")
    press(page, "Apply")
    expect(page.get_by_role("alert")).to_contain_text("Largest batch")
    expect(page.get_by_role("alert")).not_to_contain_text(re.compile(r"\$|`|max_batch_size"))


def test_focus_and_drafts_outlast_every_move(visit, server, name):
    for model in (name, name, f"{name}_other"):
        server.upload(model, models.mlp())
    page = visit(server.url, f"#model={name}&tab=request")

    def use(control, key, outcome):
        control.focus()
        page.keyboard.press(key)
        expect(outcome).to_be_visible()
        expect(control).to_be_focused(timeout=1000)

    def link(label):
        return page.get_by_role("link", name=label, exact=True)

    expect(editor(page)).to_have_value(re.compile("inputs"))
    use(page.get_by_role("button", name="Send"), "Enter", page.locator(".output"))
    editor(page).fill(DRAFT)
    use(link("Profile"), "Enter", page.locator(".toolbar"))
    use(page.get_by_role("button", name="Measure now"), "Enter", page.get_by_text("20 measured runs"))
    use(page.get_by_label("Version", exact=True), "ArrowUp", page.get_by_text("No samples yet"))
    other = page.locator(f"#models a[title={name}_other]")
    use(other, "Enter", page.get_by_role("heading", name=f"{name}_other"))
    server.upload(f"a_{name}", models.mlp())
    expect(page.locator(f"#models a[title=a_{name}]")).to_be_attached()
    expect(other).to_be_focused()
    page.locator(f"#models a[title={name}]").click()
    open_tab(page, "Try it")
    expect(editor(page)).to_have_value(DRAFT)


def test_a_link_to_what_is_gone_gives_a_notice(visit, server, name):
    server.upload(name, models.mlp())
    page = visit(server.url, "#model=nothing <b>here", refusals=[404])
    expect(page.locator("h1")).to_have_text("There is no model called nothing <b>here")
    page.goto(f"{server.url}/#model={name}&version=7")
    expect(page.locator("h1")).to_have_text(f"{name} has no version 7")
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)
    page.get_by_role("link", name="Open the model").click()
    expect(page.locator("h1")).to_have_text(name)
    server.delete(f"/v2/models/{name}")
    expect(page.locator("h1")).to_have_text(f"There is no model called {name}")


@pytest.mark.slow
def test_errors_go_when_the_connection_returns(visit, server, relay, name):
    server.upload(name, models.mlp())
    page = visit(relay.url, f"#model={name}&tab=request", outages=True)
    expect(editor(page)).to_have_value(re.compile("inputs"))
    with relay.cut():
        expect(page.locator("#outage")).to_contain_text("cannot be reached")
        press(page, "Send")
        expect(page.locator(".reply")).to_contain_text("cannot be reached")
        for tab in ("Profile", "Batching", "Graph"):
            open_tab(page, tab)
    expect(page.locator(".graph svg")).to_contain_text("Tanh")
    for tab in ("Profile", "Batching", "Try it"):
        open_tab(page, tab)
        expect(page.get_by_role("link", name=tab, exact=True)).to_have_attribute("aria-current", "page")
        expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.slow
def test_a_hung_or_stopped_server_is_obvious_and_costs_no_draft(visit):
    def assert_nothing_looks_live(label):
        # A browser that waited for its own time-out would take a minute or more.
        expect(page.locator("#connection")).to_have_text(label, timeout=20_000)
        expect(page.locator("#outage")).to_contain_text("This page is as of")
        expect(page.locator(".state.good")).to_have_count(0)
        expect(page.locator(".tile strong")).to_have_text(["–"] * 4)  # noqa: RUF001

    with Server() as server:
        server.upload("tiny", models.mlp())
        page = visit(server.url, "#model=tiny&tab=request", outages=True, refusals=[404, 503])
        send(page)
        editor(page).fill(DRAFT)
        server.process.send_signal(signal.SIGSTOP)
        try:
            assert_nothing_looks_live("No answer")
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#connection")).to_have_text("Live")
        server.stop()
        assert_nothing_looks_live("Offline")
        server.start()
        expect(page.locator(".heading")).to_contain_text("Ready")
        after_a_poll(page)
        expect(editor(page)).to_have_value(DRAFT)
        expect(editor(page)).to_be_focused()
        expect(page.get_by_role("alert")).to_have_count(0)
        page.close()


@pytest.mark.slow
def test_a_profile_says_what_it_rests_on(visit, server, name):
    graph = "(float[N, 4] x) => (float[N, 4] y) { z = Gemm(x, w) y = Relu(z) }"
    model = models.parse(graph, w=models.floats(4, 4))
    for node in model.graph.node:
        node.name = f"my_{node.op_type}"
    server.upload(name, model)
    server.infer(name, {"x": models.floats(1, 4)})
    eventually(lambda: server.json(f"/v2/models/{name}/profile")["runs"])
    page = visit(server.url, f"#model={name}")
    expect(page.locator(".toolbar")).to_contain_text(
        re.compile(r"1 sampled run, \d+ \w+ ago.*can say little")
    )

    press(page, "Measure now")
    expect(page.locator(".toolbar")).to_contain_text("20 measured runs")
    with page.expect_download() as download:
        press(page, "Download trace")
    kept = server.json(f"/v2/models/{name}/profile?source=measured&format=chrome")
    assert json.loads(download.value.path().read_text()) == kept
    expect(page.locator(".nodes")).to_contain_text("stands for my_Gemm + my_Relu")
    nodes = page.locator(".nodes code").all_inner_texts()
    open_tab(page, "Graph")
    for text in ("mean of 20 measured", *nodes):
        expect(page.locator(".graph svg")).to_contain_text(text)


@pytest.mark.slow
def test_a_request_can_become_the_example(visit, server, name):
    graph = "(float[N] x) => (float[7, 13] y) { y = Reshape(x, sizes) }"
    server.upload(name, models.parse(graph, sizes=np.array([7, 13])))
    page = visit(server.url, f"#model={name}", refusals=[400])
    press(page, "Measure now")
    page.get_by_role("link", name="Write a request in Try it").click()
    send(page, {"x": models.floats(91)})
    press(page, "Save as example")
    expect(page.locator(".request")).to_contain_text("Saved")
    open_tab(page, "Profile")
    press(page, "Measure now")
    expect(page.locator(".toolbar")).to_contain_text("20 measured runs")


@pytest.mark.slow
def test_a_narrow_window_cuts_nothing_off(visit, server, name):
    for _ in range(2):
        server.upload(name, models.conv_relu())
    page = visit(server.url, f"#model={name}")
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_label("Compare with").select_option("1")
    press(page, "Measure now")
    expect(page.locator(".comparison")).to_contain_text("Whole run")
    cut_off = """() => [...document.querySelectorAll("html, .scroll, .tile, .tabs, td.number")]
        .filter((each) => !each.checkVisibility() || each.scrollWidth > each.clientWidth + 1).length"""
    contents = {"Profile": ".nodes", "Try it": "textarea", "Tuning": ".candidates", "Rollout": ".versions td"}
    for tab, content in {**contents, "Graph": ".graph svg"}.items():
        open_tab(page, tab)
        expect(page.locator(content).first).to_be_visible()
        assert page.evaluate(cut_off) == 0, tab
    drawing = page.locator(".graph svg")
    assert drawing.bounding_box()["width"] >= 0.85 * float(drawing.get_attribute("width"))
