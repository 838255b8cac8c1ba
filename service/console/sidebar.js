// The lists of models and devices.

import { bar, byId, h, refill } from "./dom.js";
import { bytes, known, number, percent, sentence } from "./format.js";
import { linkTo } from "./route.js";

const TONES = { READY: "good", LOADING: "waiting", STARTING: "waiting", UNKNOWN: "unknown" };

export const stateBadge = (state, text = sentence(state.toLowerCase())) =>
  h(`span.state.${TONES[state] ?? "bad"}`, text);

/** The version that answers most requests that name none, or else the newest. */
export const mainVersion = (versions) =>
  versions.reduce((best, each) => ((each.share ?? 0) >= (best.share ?? 0) ? each : best));

export function showModels(byName, selected, tab) {
  const links = [...byName].map(([name, versions]) => {
    const { state, version } = mainVersion(versions);
    const rate = versions.reduce((sum, each) => sum + (each.traffic?.rate ?? 0), 0);
    const activity = state !== "READY" ? state.toLowerCase() : rate ? `${number(rate)}/s` : "idle";
    return h(
      "a",
      { key: name, href: linkTo({ model: name, tab }), title: name, ariaCurrent: name === selected ? "page" : null },
      stateBadge(state, ""),
      h("span.name", name),
      h("small", `v${version}`),
      h("small.rate", activity),
    );
  });
  refill(byId("models"), links);
}

export function showDevices(devices) {
  refill(byId("devices"), devices.map(deviceCard));
}

function deviceCard(device) {
  const [used, total] = [device.memory_bytes, device.memory_total_bytes];
  const facts = [
    device.provider?.replace("ExecutionProvider", ""),
    device.timing === "compute" && `threads: ${device.threads}`,
    device.restarts && `restarts: ${device.restarts}`,
  ];
  return h(
    "div.card.device",
    h("header", h("strong", device.name), stateBadge(device.state)),
    h("small", facts.filter(Boolean).join(" · ")),
    h(
      "dl",
      [h("dt", "Busy"), h("dd", bar(device.busy ?? 0)), h("dd", known(device.busy, (busy) => percent(busy, 0)))],
      [h("dt", "Memory"), h("dd", bar(total ? used / total : 0, "layout")), h("dd", known(used || null, bytes))],
      [h("dt", "Queue"), h("dd"), h("dd", known(device.queue_depth, number))],
    ),
  );
}
