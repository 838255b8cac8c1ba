// Which versions answer the requests that name none, and how a shadowed version's answers compare.

import { json, modelPath, patch } from "./api.js";
import { action, ask, bar, card, field, h, refill, setOptions, table, tile } from "./dom.js";
import { feed } from "./feed.js";
import { cosine, duration, errorSize, known, number, percent, sentence } from "./format.js";

export const trafficPath = (name) => `${modelPath(name)}/traffic`;

/** Resolves to whether a version may get traffic. The user is asked if its inputs or outputs differ. */
export async function acceptsChanges(version, changes, verb) {
  if (!changes?.length) return true;
  const details = [
    h("ul", changes.map(({ message }) => h("li", `${sentence(message)}.`))),
    h("p", "Callers that were written for the serving version may fail."),
  ];
  return ask(`Version ${version} has other inputs or outputs`, details, `${verb} anyway`);
}

export function rolloutTab(_, model) {
  const path = trafficPath(model.name);
  const [outlet, trialOutlet, policy, list, comparison] = [h("div"), h("div"), h("p.grow"), h("div"), h("div")];
  const candidate = h("select", { required: true });
  const amount = h("input", { type: "number", min: 0.01, max: 100, step: "any", value: 10, required: true });
  let [versions, shown] = [[], null];

  function show(traffic) {
    shown = traffic;
    const others = versions.filter((version) => version !== traffic.default_version).reverse();
    const chosen = candidate.value || String(traffic.shadow?.version);
    setOptions(candidate, others.map((version) => [version, `Version ${version}`]), chosen);
    trial.disabled = !others.length;
    refill(policy, traffic.weights ? "New versions are held until you promote them." : "The newest version answers.");
    refill(hold, traffic.weights ? "Follow the newest" : "Hold new versions");
    refill(list, versionTable(versions, traffic, promoteButton));
    refill(comparison, describeShadow(traffic));
    stop.hidden = !traffic.shadow;
  }
  const reports = feed(path, show);

  /** Sends the fields that `decide` makes of the server's current state, unless it makes none. */
  async function change(decide) {
    const changes = await decide(await json("GET", path));
    if (changes) reports.accept(await patch(path, changes));
  }
  /** Gives `version` traffic by setting `weights`, once the user has accepted how it differs. */
  async function withWeights(traffic, version, verb, weights) {
    if (!(await acceptsChanges(version, traffic.changes[version], verb))) return null;
    // A version that answers everything has nothing left to be compared with.
    const endsShadow = String(traffic.shadow?.version) === version && Object.keys(weights ?? {}).length <= 1;
    return { weights, ...(endsShadow && { shadow: null }) };
  }
  const promoteButton = (version, label) =>
    action("button", label, outlet, () =>
      change((traffic) => withWeights(traffic, version, promotionVerb(version, traffic), { [version]: 1 })),
    );
  const hold = action("button", "Hold new versions", outlet, () => {
    const isHolding = Boolean(shown?.weights);
    return change((traffic) => (isHolding ? withWeights(traffic, versions.at(-1), "Promote", null) : { weights: traffic.shares }));
  });
  const trialButton = (label, decide) =>
    action("button", label, trialOutlet, async () => {
      const [version, part] = [candidate.value, amount.valueAsNumber / 100];
      if (amount.reportValidity()) await change((traffic) => decide(traffic, version, part));
    });
  const shadow = trialButton("Shadow", (_, version, share) => ({ shadow: { version: Number(version), share } }));
  const share = trialButton("Share", (traffic, version, part) =>
    withWeights(traffic, version, "Share", weightsWith(traffic.shares, version, part)),
  );
  const stop = action("button", "Stop shadowing", trialOutlet, async () => {
    await change(() => ({ shadow: null }));
    shadow.focus();
  });
  stop.hidden = true;

  const trial = h(
    "fieldset",
    { disabled: true },
    field("Candidate", candidate),
    field("Percent of requests", amount, "Shadow runs copies of them on the candidate. Share lets it answer them."),
    h("div.toolbar", shadow, share),
  );
  const element = h(
    "div",
    reports.outlet,
    h(
      "div.stack",
      card("versions", "Requests that name no version", h("div.toolbar", policy, hold), list, outlet),
      h(
        "div.columns",
        card("trial", "Try a version", trial, trialOutlet),
        card("shadow", "Shadow", comparison, h("div.actions", stop)),
      ),
    ),
  );
  function update(isOpening, all) {
    versions = all.filter((each) => each.platform).map(({ version }) => version);
    reports.update(isOpening);
  }
  return { element, update };
}

function promotionVerb(version, { shares }) {
  const replacesNewer = Object.entries(shares).some(([each, share]) => share && Number(each) > Number(version));
  return replacesNewer ? "Roll back" : "Promote";
}

/** Weights that give `part` to `version`, and divide the rest as it is divided now. */
function weightsWith(shares, version, part) {
  const others = Object.entries(shares).filter(([each, share]) => each !== version && share && part < 1);
  const total = others.reduce((sum, [, share]) => sum + share, 0);
  const weights = [[version, part], ...others.map(([each, share]) => [each, ((1 - part) * share) / total])];
  return Object.fromEntries(weights.map(([each, weight]) => [each, Number((100 * weight).toPrecision(6))]));
}

function versionTable(versions, traffic, promoteButton) {
  const newestFirst = versions.toReversed();
  const row = (version) => {
    const share = traffic.shares[version] ?? 0;
    const changes = traffic.changes[version] ?? [];
    const button = promoteButton(version, share === 1 ? "Serving" : promotionVerb(version, traffic));
    if (share === 1) button.ariaDisabled = "true";
    return [
      [h("strong", `Version ${version}`), String(traffic.shadow?.version) === version && h("span.tag.layout", "shadow")],
      share > 0 && bar(share),
      percent(share),
      changes.map(({ message }) => h("small.line.caution", `${sentence(message)}.`)),
      button,
    ];
  };
  return table(["Version", "", ">Share", "Differences from the serving version", ""], newestFirst.map(row), newestFirst);
}

function describeShadow({ shadow, comparison }) {
  if (!shadow) return h("p.muted", "No version is shadowed. Shadowing compares answers and speed, and changes no reply.");
  const { requests, failures, dropped, error, lowest_cosine, top1_agreement, serving_run_ms, candidate_run_ms } = comparison ?? {};
  const time = (ms) => known(ms, () => duration(ms / 1000));
  const lost = `${known(failures, number)} failed, ${known(dropped, number)} dropped`;
  return [
    h("p", `Version ${shadow.version} also runs ${number(100 * shadow.share)}% of the requests.`),
    h(
      "div.tiles",
      tile("Compared", known(requests, number), h(failures ? "small.worse" : "small", lost)),
      tile("Run time", time(candidate_run_ms), h("small", `${time(serving_run_ms)} now serving`)),
      tile("Error", known(error, errorSize)),
      tile("Lowest cosine", known(lowest_cosine, cosine)),
      tile("Top-1 agreement", known(top1_agreement, percent)),
    ),
    comparison?.last_failure && h("p.caution", `${sentence(comparison.last_failure)}.`),
  ];
}
