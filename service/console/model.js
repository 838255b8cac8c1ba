// One model version: its heading, its traffic, and the tabs.

import { call, json, modelPath } from "./api.js";
import { batchingTab } from "./batching.js";
import { action, byId, confirmed, fill, h, problem, refill, setOptions } from "./dom.js";
import { bytes, duration, NONE, number, shape } from "./format.js";
import { graphTab } from "./graph.js";
import { profileTab } from "./profile.js";
import { requestTab } from "./request.js";
import { currentRoute, linkTo } from "./route.js";
import { stateBadge } from "./sidebar.js";

// Each builds `{element, update}`. `update(isOpening, versions)` is called after each poll while the tab shows.
const TABS = new Map([
  ["profile", ["Profile", profileTab]],
  ["graph", ["Graph", graphTab]],
  ["request", ["Try it", requestTab]],
  ["batching", ["Batching", batchingTab]],
]);
const MAX_TENSORS = 8;
const SVG = "http://www.w3.org/2000/svg";

export function modelPage(model, refresh) {
  const path = modelPath(model.name, model.version);
  const [outlet, tensors, tiles, links, panel] = ["div", "div.tensors", "div.tiles", "nav.tabs", "div"].map(
    (selector) => h(selector),
  );
  const picker = h("select", { ariaLabel: "Version" });
  picker.onchange = () => {
    location.hash = linkTo({ model: model.name, version: picker.value, tab: currentRoute().tab });
  };
  const remove = action("button.danger", "Delete", outlet, async () => {
    byId("delete-title").textContent = `Delete version ${model.version} of ${model.name}?`;
    if (!(await confirmed(byId("delete-dialog")))) return;
    await call("DELETE", path);
    await refresh();
  });
  const size = model.platform === "ensemble" ? "Pipeline" : model.size_bytes && bytes(model.size_bytes);
  const heading = h(
    "header.heading",
    h("h1", model.name),
    picker,
    stateBadge(model.state),
    h("small.grow", size),
    model.source === "store" ? remove : h("small", "Served from a path"),
  );
  const isReady = model.state === "READY";
  if (isReady) {
    json("GET", path, { background: true }).then(
      ({ inputs, outputs }) => fill(tensors, tensorList("In", inputs), tensorList("Out", outputs)),
      (error) => fill(outlet, problem(error)),
    );
  }
  const tabs = new Map();
  // The Profile tab chooses between live samples and a measurement, and the Graph tab follows it.
  const shown = { source: "live" };

  function update({ traffic }, versions, route) {
    setOptions(picker, versions.map(({ version }) => [version, `Version ${version}`]), model.version);
    if (!isReady) return;
    if (traffic) refill(tiles, trafficTiles(traffic));
    const current = TABS.has(route.tab) ? route.tab : "profile";
    const link = ([tab, [label]]) => {
      const href = linkTo({ ...route, model: model.name, tab });
      return h("a", { href, ariaCurrent: tab === current ? "page" : null }, label);
    };
    refill(links, [...TABS].map(link));
    if (!tabs.has(current)) tabs.set(current, TABS.get(current)[1](path, model, shown));
    const tab = tabs.get(current);
    const isOpening = panel.firstChild !== tab.element;
    if (isOpening) fill(panel, tab.element);
    tab.update?.(isOpening, versions);
  }

  const unready = h("div.card.empty", model.reason ? problem({ message: model.reason }) : h("p", "Loading…"));
  return { element: [heading, outlet, isReady ? [tensors, tiles, links, panel] : unready], update };
}

function tensorList(label, tensors) {
  const chip = (each) => h("span.tensor", h("code", each.name), h("small", `${each.datatype} ${shape(each.shape)}`));
  const more = tensors.length - MAX_TENSORS;
  return h("div", h("small", label), tensors.slice(0, MAX_TENSORS).map(chip), more > 0 && h("small", `and ${more} more`));
}

function trafficTiles(traffic) {
  const tile = (label, value, detail) => h("div.card.tile", h("small", label), h("strong", value), detail);
  const known = (value, format) => (value === null ? NONE : format(value));
  return [
    tile("Requests a second", number(traffic.rate), sparkline(traffic.rates)),
    tile("Mean latency", known(traffic.latency, duration), h("small", `${known(traffic.queued, duration)} in the queue`)),
    tile("Rows a run", known(traffic.rowsPerRun, number), h("small", "mean batch size")),
    tile("Answered", number(traffic.requests), h(traffic.failures ? "small.worse" : "small", `${number(traffic.failures)} failed`)),
  ];
}

function sparkline(values) {
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS(SVG, tag));
  const top = Math.max(...values) || 1;
  const points = values.map((value, index) => `${(100 * index) / (values.length - 1 || 1)},${19 - (18 * value) / top}`);
  svg.setAttribute("viewBox", "0 0 100 20");
  svg.setAttribute("preserveAspectRatio", "none");
  line.setAttribute("points", points.join(" "));
  svg.append(line);
  return svg;
}
