// Whether requests are merged and why, and the settings that decide it.

import { h, refill } from "./dom.js";
import { feed } from "./feed.js";
import { sentence } from "./format.js";
import { settingsForm } from "./settings.js";

const MODES = { auto: "Auto: merge when it is safe", on: "On: always merge", off: "Off: never merge" };

export function batchingTab(path) {
  const verdict = h("section.card.verdict");
  const mode = h("select", Object.entries(MODES).map(([value, label]) => h("option", { value }, label)));
  const size = h("input", { type: "number", min: 1, max: 2 ** 20, placeholder: "By measured cost" });
  const delay = h("input", { type: "number", min: 0, max: 60_000, step: "any", required: true });
  const reports = feed(`${path}/batching`, (report) => {
    refill(verdict, describe(report));
    settings.show(report);
  });
  const fields = {
    mode: ["Mode", mode, "With On, you vouch that no row affects another row's answer."],
    max_batch_size: ["Largest batch", size, "In rows. Empty lets the measured cost decide."],
    max_queue_delay_ms: ["Longest wait", delay, "In milliseconds, for more requests. With 0, a batch takes what is waiting."],
  };
  const settings = settingsForm(`${path}/batching`, fields, reports.accept, "Applied, from the next batch on.");
  return { element: h("div", reports.outlet, h("div.columns", settings.form, verdict)), update: reports.update };
}

function describe({ merging, reason, padding, padding_reason, trimming, trimming_reason, fixed_batch_size }) {
  const finding = (isOn, title, why) => [
    h("h2", h(`span.state.${isOn ? "good" : "unknown"}`), title),
    h("p", `${sentence(why)}.`),
  ];
  return [
    finding(merging, merging ? "Requests are merged" : "Requests are not merged", reason),
    fixed_batch_size && h("p", `The model has a fixed batch of ${fixed_batch_size}.`),
    merging && finding(padding, padding ? "Mixed lengths share a run" : "Only equal shapes share a run", padding_reason),
    padding && finding(trimming, `Callers' padding is ${trimming ? "skipped" : "computed"}`, trimming_reason),
  ];
}
