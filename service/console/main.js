// Starts the console, and keeps the page in step with the server and the URL.

import { announceAccepted, changeKey } from "./api.js";
import { byId, fill, h, refill } from "./dom.js";
import { poll } from "./live.js";
import { modelPage } from "./model.js";
import { currentRoute, linkTo } from "./route.js";
import { mainVersion, showDevices, showModels } from "./sidebar.js";
import { acceptUploads } from "./upload.js";

const POLL_MS = 1000;

const page = modelPage(refresh);
const welcome = byId("welcome").content.firstElementChild.cloneNode(true);
const notice = h("div.card.empty");

// The server's latest answer, as `{models, devices, time}`.
let latest = null;
// Why that answer is out of date, as `{label, message, needsKey}`, or null while it is current.
let outage = null;
let polls = Promise.resolve();

/** Polls run one at a time, so an older answer never replaces a newer one. */
function refresh() {
  polls = polls.then(async () => {
    try {
      const live = await poll(() => render({ label: "No answer", message: "The server does not answer" }));
      live.models.sort((a, b) => a.name.localeCompare(b.name) || a.version - b.version);
      latest = { ...live, time: new Date() };
    } catch ({ message, needsKey }) {
      return render({ label: needsKey ? "Locked" : "Offline", message, needsKey });
    }
    if (outage) announceAccepted();
    render(null);
  });
  polls = polls.catch(reportError);
  return polls;
}

function render(newOutage = outage) {
  outage = newOutage;
  showConnection();
  if (!latest) return outage && showLockedOut();
  // During an outage, no state or rate is known.
  const unknown = outage && { state: "UNKNOWN", traffic: null, busy: null, queue_depth: null, memory_bytes: null };
  const [models, devices] = [latest.models, latest.devices].map((all) => all.map((each) => ({ ...each, ...unknown })));
  const byName = Map.groupBy(models, (model) => model.name);
  const route = currentRoute();
  const name = route.model?.normalize() ?? models[0]?.name;
  const versions = byName.get(name);
  const model = route.version ? versions?.find((each) => each.version === route.version) : versions && mainVersion(versions);
  showDevices(devices);
  showModels(byName, name, route.tab);
  document.title = model ? `${name} · opserve` : "opserve";
  if (!model) return name ? showMissing(name, versions && route.version) : show(welcome);
  // The URL names what is on screen, so that an upload or a deletion elsewhere cannot put another version there.
  if (!route.version) history.replaceState(null, "", linkTo({ model: name, version: model.version, tab: route.tab }));
  show(page.element);
  page.update(model, versions, route.tab);
}

function show(element) {
  if (byId("main").firstChild !== element) fill(byId("main"), element);
}

function showConnection() {
  byId("connection").className = `state ${outage ? "bad" : latest ? "good" : ""}`;
  refill(byId("connection"), outage?.label ?? (latest ? "Live" : "Connecting"));
  const isStale = document.body.classList.toggle("stale", Boolean(outage && latest));
  byId("outage").hidden = !isStale;
  refill(byId("outage"), isStale && `${outage.message}. This page is as of ${latest.time.toLocaleTimeString()}.`);
}

function showLockedOut() {
  const button = outage.needsKey && h("button.primary", { onclick: byId("key-button").onclick }, "Enter a key");
  refill(notice, h("h1", outage.needsKey ? "This server is locked" : "No connection"), h("p", outage.message), button);
  show(notice);
}

function showMissing(name, version) {
  refill(
    notice,
    h("h1", version ? `${name} has no version ${version}` : `There is no model called ${name}`),
    h("p", "It may have been deleted, or the link may be wrong."),
    h("a.button", { href: linkTo(version ? { model: name } : {}) }, version ? "Open the model" : "Go to the start"),
  );
  show(notice);
}

welcome.querySelector("pre").textContent = `opserve push model.onnx --url ${new URL(".", location).href.slice(0, -1)}`;
byId("key-button").onclick = () => changeKey().then(refresh);
addEventListener("hashchange", () => render());
acceptUploads(async (route) => {
  await refresh();
  location.hash = linkTo(route);
});
for (;;) {
  if (!document.hidden || !latest) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
