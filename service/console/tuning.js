// The builds that were tried for a version, the error that is allowed, and a search on demand.

import { json } from "./api.js";
import { action, card, h, refill, table } from "./dom.js";
import { feed } from "./feed.js";
import { cosine, count, errorSize, known, percent, sentence } from "./format.js";
import { settingsForm } from "./settings.js";

const STATES = {
  off: ["unknown", "Tuning is off"],
  waiting: ["unknown", "No search yet"],
  searching: ["waiting", "Searching"],
  tuned: ["good", "Tuned"],
  reverted: ["bad", "Back on the original"],
};

export function tuningTab(path) {
  const [outlet, status, results] = [h("div"), h("div"), h("div")];
  const reports = feed(`${path}/tuning`, (report) => {
    refill(status, describe(report));
    refill(results, report.candidates.length && candidatesCard(report.candidates));
    search.hidden = report.state === "off";
    settings.show(report);
  });
  const tolerance = h("input", { type: "number", min: 0, step: "any", required: true });
  const hint = "The error allowed in an output, relative to its size: 0.02 is 2%. With 0, answers equal the original's to rounding.";
  const fields = { tolerance: ["Tolerance", tolerance, hint] };
  const settings = settingsForm(`${path}/tuning`, fields, reports.accept, "Applied.");
  const search = action("button.primary", "Search now", outlet, async () => {
    reports.accept(await json("POST", `${path}/tuning`));
  });
  search.hidden = true;
  const verdict = h("section.card.verdict", status, h("div.actions", search), outlet);
  const element = h("div", reports.outlet, h("div.stack", h("div.columns", settings.form, verdict), results));
  return { element, update: reports.update };
}

function describe({ state, reason, samples, progress }) {
  const [tone, title] = STATES[state] ?? ["unknown", sentence(state)];
  return [
    h("h2", h(`span.state.${tone}`), title),
    h("p", reason && `${sentence(reason)}.`),
    state !== "off" && h("p", `Builds are compared on live requests: ${count(samples, "sample")} so far.`),
    progress && h("progress", { max: progress.total || 1, value: progress.done, ariaLabel: "Candidates tried" }),
  ];
}

function candidatesCard(candidates) {
  const hasDevices = new Set(candidates.map(({ device }) => device)).size > 1;
  const row = (each) => [
    [h("code", each.name), each.serving && h("span.tag.good", "serving"), hasDevices && h("small.line", each.device)],
    known(each.speedup, (speedup) => `${speedup.toFixed(2)}×`),
    [known(each.error, errorSize), Number.isFinite(each.live_error) && h("small.line", `${errorSize(each.live_error)} live`)],
    known(each.cosine, cosine),
    known(each.top1_agreement, percent),
    h("small", sentence(each.reason ?? "")),
  ];
  const headings = ["Build", ">Speed-up", ">Error", ">Lowest cosine", ">Top-1 agreement", "Reason"];
  return card("candidates", "Candidates", table(headings, candidates.map(row)));
}
