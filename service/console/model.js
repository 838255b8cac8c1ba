// The page of one model version: its heading, its traffic, and the tabs.

import { call, modelPath } from "./api.js";
import { batchingTab } from "./batching.js";
import { action, ask, fill, h, problem, refill, setOptions } from "./dom.js";
import { feed } from "./feed.js";
import { bytes, percent, shape } from "./format.js";
import { graphTab } from "./graph.js";
import { profileTab } from "./profile.js";
import { requestTab } from "./request.js";
import { rolloutTab } from "./rollout.js";
import { currentRoute, linkTo } from "./route.js";
import { stateBadge } from "./sidebar.js";
import { trafficTiles } from "./tiles.js";
import { tuningTab } from "./tuning.js";

// Each builds `{element, update}`. While a tab shows, `update(isOpening, versions)` follows each poll.
const TABS = new Map([
  ["profile", ["Profile", profileTab]],
  ["graph", ["Graph", graphTab]],
  ["request", ["Try it", requestTab]],
  ["batching", ["Batching", batchingTab]],
  ["tuning", ["Tuning", tuningTab]],
  ["rollout", ["Rollout", rolloutTab]],
]);
const MAX_TENSORS = 8;
const METADATA_MS = 10_000;

/** One page serves all versions, and each version's tabs are kept. So focus and typed text outlast any change. */
export function modelPage(refresh) {
  const [title, facts, outlet, trouble] = [h("h1"), h("span.facts.grow"), h("div"), h("div")];
  const [tensors, tiles, links, panel] = [h("div"), h("div.tiles"), h("nav.tabs"), h("div.panel")];
  const views = new Map();
  let shown = null;

  const picker = h("select", { ariaLabel: "Version" });
  picker.onchange = () => {
    location.hash = linkTo({ ...currentRoute(), version: picker.value });
  };
  const remove = action("button.danger", "Delete", outlet, async () => {
    const { model, versions } = shown;
    if (!(await deleteVersion(model))) return;
    await refresh();
    location.hash = linkTo(versions.length > 1 ? { model: model.name, tab: currentRoute().tab } : {});
  });

  function update(model, versions, wantedTab) {
    const path = modelPath(model.name, model.version);
    const isArriving = shown?.path !== path;
    if (isArriving) fill(outlet);
    shown = { path, model, versions };
    refill(title, model.name);
    setOptions(picker, versions.map(({ version }) => [version, `Version ${version}`]), model.version);
    refill(facts, describe(model, versions));
    remove.hidden = model.source !== "store";
    const isWaiting = model.state === "LOADING" && !model.reason;
    refill(trouble, isWaiting ? h("p.muted", "Loading…") : model.reason && problem({ message: model.reason }));

    const current = TABS.has(wantedTab) ? wantedTab : "profile";
    const link = ([tab, [label]]) => {
      const href = linkTo({ model: model.name, version: model.version, tab });
      return h("a", { href, ariaCurrent: tab === current ? "page" : null }, label);
    };
    refill(links, [...TABS].map(link));
    refill(tiles, trafficTiles(model.traffic));
    // Only a loaded version has a platform. One that is loading again keeps its tabs on screen.
    if (model.platform && !views.has(path)) views.set(path, versionView(path, model));
    const view = views.get(path);
    body.hidden = !view;
    if (!view) return;
    if (tensors.firstChild !== view.element) fill(tensors, view.element);
    const tab = view.tab(current);
    const isOpening = panel.firstChild !== tab.element;
    if (isOpening) fill(panel, tab.element);
    if (!model.platform) return;
    view.update(isArriving);
    tab.update(isOpening, versions);
  }

  const body = h("div", tensors, tiles, links, panel);
  return { element: h("div", h("header.heading", title, picker, facts, remove), outlet, trouble, body), update };
}

/** What is kept for each version: the list of its tensors, and the tabs that were opened. */
function versionView(path, model) {
  const [list, tabs] = [h("div.tensors"), new Map()];
  const show = ({ inputs, outputs }) => refill(list, tensorList("In", inputs), tensorList("Out", outputs));
  const metadata = feed(path, show, { everyMs: METADATA_MS });
  // The Profile tab chooses between live samples and a measurement, and the Graph tab follows it.
  const shown = { source: "live" };
  function tab(name) {
    if (!tabs.has(name)) tabs.set(name, TABS.get(name)[1](path, model, shown));
    return tabs.get(name);
  }
  return { element: h("div", metadata.outlet, list), update: metadata.update, tab };
}

function describe({ state, platform, size_bytes, source, share }, versions) {
  const hasShare = state === "READY" && (versions.length > 1 || share < 1);
  return [
    stateBadge(state),
    h("small", platform === "ensemble" ? "Pipeline" : size_bytes && bytes(size_bytes)),
    hasShare && h("small", share ? `${percent(share, 0)} of traffic` : "Served by its number only"),
    source !== "store" && h("small", "Served from a path"),
  ];
}

/** Resolves to whether the version was deleted. A version that is still needed takes a second question. */
async function deleteVersion({ name, version }) {
  const consequence = h("p", "It leaves service and the store, and its number is never used again.");
  if (!(await ask(`Delete version ${version} of ${name}?`, consequence, "Delete"))) return false;
  try {
    await call("DELETE", modelPath(name, version));
  } catch (error) {
    if (error.status !== 409) throw error;
    const details = [h("p", `${error.message}.`), h("p", "Requests that depend on it may fail once it is gone.")];
    if (!(await ask(`Version ${version} is still needed`, details, "Delete anyway"))) return false;
    await call("DELETE", `${modelPath(name, version)}?force=true`);
  }
  return true;
}

function tensorList(label, tensors) {
  const chip = (each) => h("span.tensor", h("code", each.name), h("small", `${each.datatype} ${shape(each.shape)}`));
  const more = tensors.length - MAX_TENSORS;
  return h("div", h("small", label), tensors.slice(0, MAX_TENSORS).map(chip), more > 0 && h("small", `and ${more} more`));
}
