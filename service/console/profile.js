// Where a model's time goes: by op type, by node, and against another version.

import { call } from "./api.js";
import { action, bar, card, fill, h, refill, save, setOptions, table } from "./dom.js";
import { feed } from "./feed.js";
import { age, count, duration, number, percent, shape } from "./format.js";
import { linkTo } from "./route.js";

const REFRESH_MS = 5000;
const SLOWEST_NODES = 12;
const FEW_RUNS = 5;
const TIMINGS = {
  compute: "Compute time on the CPU.",
  launch: "Launch time only: the device works on after each node returns. Measure now for its own time.",
  device: "Device time: each node was waited for.",
};

export function profileTab(path, model, shown) {
  const [outlet, summary, results] = [h("div"), h("p.grow"), h("div.stack")];
  const baseline = h("select", { ariaLabel: "Compare with", hidden: true });
  const canMeasure = model.platform !== "ensemble";
  const comparing = () => (baseline.value ? { compare: baseline.value } : {});
  const profilePath = (query) => `${path}/profile?${new URLSearchParams(query)}`;

  function show(report) {
    live.hidden = shown.source === "live";
    trace.hidden = !report.runs;
    refill(summary, report.runs && describe(report));
    refill(results, report.runs ? cards(report) : noSamples(report.source, canMeasure));
  }
  const shownPath = () => profilePath({ source: shown.source, ...comparing() });
  const reports = feed(shownPath, show, { everyMs: REFRESH_MS, read: fetchReport });

  const live = action("button", "Live samples", outlet, async () => {
    shown.source = "live";
    measure.focus();
    await reports.update(true);
  });
  const measure = action("button.primary", "Measure now", outlet, async () => {
    try {
      const report = await fetchReport("POST", profilePath(comparing()));
      // A measurement stays on screen until the user asks for live samples again.
      shown.source = "measured";
      reports.accept(report);
    } catch (error) {
      if (!error.message.includes("refuses generated inputs")) throw error;
      fill(outlet, exampleNeeded(model));
    }
  });
  const trace = action("button", "Download trace", outlet, async () => {
    const { body } = await call("GET", profilePath({ format: "chrome", source: shown.source }));
    save(body, `${model.name}-${model.version}.trace.json`);
  });
  trace.title = "A Chrome trace, which Perfetto opens";
  live.hidden = trace.hidden = true;
  baseline.onchange = () => (shown.source === "measured" && baseline.value ? measure.click() : reports.update(true));

  function update(isOpening, versions) {
    const others = versions.filter((each) => each.platform && each.version !== model.version);
    const options = others.map(({ version }) => [version, `Against version ${version}`]);
    setOptions(baseline, [["", "Compare with…"], ...options]);
    baseline.hidden = !others.length;
    if (isOpening) fill(outlet);
    reports.update(isOpening);
  }

  const toolbar = h("div.toolbar", summary, baseline, live, trace, canMeasure && measure);
  return { element: h("div", toolbar, outlet, reports.outlet, results), update };
}

/** Adds the report's age by the server's clock, which may differ from the browser's. */
async function fetchReport(...request) {
  const { body, header } = await call(...request);
  const report = JSON.parse(await body.text());
  return { ...report, ageSeconds: Date.parse(header("Date")) / 1000 - report.taken_at };
}

function describe({ runs, source, run_seconds, device, batch_rows, timing, ageSeconds }) {
  const origin = count(runs, source === "live" ? "sampled run" : "measured run");
  return [
    h("strong", `${duration(run_seconds / runs)} a run`),
    ` on ${device}, batch size ${number(batch_rows)}, from ${origin}, ${age(ageSeconds)}`,
    h("small.line", TIMINGS[timing]),
    runs < FEW_RUNS && h("small.line.caution", `${count(runs, "run")} can say little: the next may differ widely.`),
  ];
}

function exampleNeeded({ name, version }) {
  const link = h("a", { href: linkTo({ model: name, version, tab: "request" }) }, "Write a request in Try it");
  const advice = [link, ", and press Save as example."];
  return h("p.problem", { role: "alert" }, "This model refuses generated inputs. ", advice);
}

function noSamples(source, canMeasure) {
  const hint =
    source === "live"
      ? `Samples are taken from live requests. Send some${canMeasure ? ", or measure the example now" : ""}.`
      : "The version was loaded anew since it was measured. Measure it again.";
  return h("div.card.empty", h("h2", source === "live" ? "No samples yet" : "No measurement"), h("p", hint));
}

/** The node's name as the Graph tab has it, and then the nodes of the uploaded file that it stands for. */
function nodeName({ name, provider, original_nodes }) {
  const origins = original_nodes.slice(0, 3).join(" + ") + (original_nodes.length > 3 ? " + …" : "");
  return [h("code", { title: provider }, name), origins !== name && origins && h("small.line", `stands for ${origins}`)];
}

const opType = (row) => [row.op_type, row.category !== "compute" && h(`span.tag.${row.category}`, row.category)];

function cards({ source, runs, ops, nodes, comparison }) {
  const cost = (row, rows) => [
    bar(row.share / (rows[0].share || 1), row.category),
    percent(row.share),
    duration(row.seconds / runs),
  ];
  const opRows = ops.map((op) => [opType(op), ...cost(op, ops), number(op.calls / runs)]);
  const nodeRows = nodes.slice(0, SLOWEST_NODES).map((node) => [
    nodeName(node),
    opType(node),
    h("small", { title: `from ${node.input_shapes.map(shape).join(", ")}` }, node.output_shapes.map(shape).join(", ")),
    ...cost(node, nodes),
  ]);
  return [
    comparison && comparisonCard(comparison, source),
    card("ops", "Time by op type", table(["Op type", "", ">Share", ">Time", ">Calls"], opRows)),
    card("nodes", "Slowest nodes", table(["Node", "Op type", "Output", "", ">Share", ">Time"], nodeRows)),
  ];
}

function comparisonCard({ baseline_version, declined, runs, batch_rows, run, ops }, source) {
  const title = `Against version ${baseline_version}`;
  if (declined) {
    const hint = source === "live" ? " Measure now runs both on one request." : "";
    return card("comparison", title, h("p", `There is no fair comparison: ${declined}.${hint}`));
  }
  const longest = Math.max(...ops.flatMap((op) => [op.seconds, op.baseline_seconds])) || 1;
  const row = (label, bars, { seconds, baseline_seconds, change_seconds, ratio }) => [
    label,
    bars,
    duration(baseline_seconds),
    duration(seconds),
    h(change_seconds > 0 ? "span.worse" : "span.better", (change_seconds > 0 ? "+" : "") + duration(change_seconds)),
    ratio === null ? "new" : `${ratio.toFixed(2)}×`,
  ];
  const bars = (op) => [bar(op.baseline_seconds / longest, "baseline"), bar(op.seconds / longest, op.category)];
  return card(
    "comparison",
    [title, h("small", ` on ${runs} like runs of batch size ${number(batch_rows)}`, h("span", ", in grey"))],
    table(
      ["Op type", "", `>Version ${baseline_version}`, ">This", ">Change", ">Ratio"],
      [row(h("strong", "Whole run"), "", run), ...ops.map((op) => row(opType(op), bars(op), op))],
    ),
  );
}
