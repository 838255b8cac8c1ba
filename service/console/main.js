// Starts the console, and keeps the page in step with the server and the URL.

import { changeKey } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { poll } from "./live.js";
import { modelPage } from "./model.js";
import { currentRoute, linkTo } from "./route.js";
import { newest, showDevices, showModels } from "./sidebar.js";
import { acceptUploads } from "./upload.js";

const POLL_MS = 1000;

let models = null;
let page = { key: null };
let polls = Promise.resolve();

/** Polls run one at a time, so an older answer never replaces a newer one. */
function refresh() {
  polls = polls.then(async () => {
    try {
      const live = await poll();
      models = live.models.sort((a, b) => a.name.localeCompare(b.name) || a.version - b.version);
      showDevices(live.devices);
      showConnection("good", "Live");
    } catch (error) {
      showConnection("bad", error.needsKey ? "Locked" : "Offline");
      if (!models) show(error.message, () => ({ element: lockedOut(error) }));
    }
    render();
  });
  return polls;
}

function showConnection(tone, text) {
  const badge = byId("connection");
  if (badge.textContent !== text) Object.assign(badge, { className: `state ${tone}`, textContent: text });
}

function render() {
  if (!models) return;
  const route = currentRoute();
  const byName = Map.groupBy(models, (model) => model.name);
  const versions = byName.get(route.model) ?? byName.values().next().value;
  const model = versions && (versions.find((each) => each.version === route.version) ?? newest(versions));
  showModels(byName, model?.name, route.tab);
  document.title = model ? `${model.name} · opserve` : "opserve";
  if (!model) return show("welcome", welcome);
  show(JSON.stringify([model.name, model.version, model.state, model.reason]), () => modelPage(model, refresh));
  page.update(model, versions, route);
}

/** Rebuilds the page only when its key changes, so that polling keeps what the user has typed. */
function show(key, build) {
  if (key === page.key) return;
  page = { key, ...build() };
  fill(byId("main"), page.element);
}

function welcome() {
  const element = byId("welcome").content.cloneNode(true);
  const url = new URL(".", location).href.slice(0, -1);
  element.querySelector("pre").textContent = `opserve push model.onnx --url ${url}`;
  return { element };
}

function lockedOut(error) {
  return h(
    "div.card.empty",
    h("h1", error.needsKey ? "This server is locked" : "No connection"),
    h("p", error.message),
    error.needsKey && h("button.primary", { onclick: byId("key-button").onclick }, "Enter a key"),
  );
}

byId("key-button").onclick = () => changeKey().then(refresh);
addEventListener("hashchange", render);
acceptUploads(async ({ name }) => {
  await refresh();
  location.hash = linkTo({ model: name });
});
for (;;) {
  if (!document.hidden || !models) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
