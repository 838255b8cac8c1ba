// Where a model's time goes: by op type, by node, and against another version.

import { call, json } from "./api.js";
import { action, bar, fill, h, problem, refill, save, setOptions, table } from "./dom.js";
import { duration, number, percent, shape } from "./format.js";

const REFRESH_MS = 5000;
const SLOWEST_NODES = 12;
const TIMINGS = {
  compute: "Compute time on the CPU.",
  launch: "Launch time only: the device works on after each node returns. Measure now for its own time.",
  device: "Device time: each node was waited for.",
};

export function profileTab(path, model, shown) {
  const [outlet, summary, results] = [h("div"), h("p.grow"), h("div.stack")];
  const baseline = h("select", { ariaLabel: "Compare with" });
  const canMeasure = model.platform !== "ensemble";
  // A measured profile stays on screen until the user asks for live samples again.
  const isMeasured = () => shown.source === "measured";
  let [loadedAt, latest] = [0, 0];

  async function load(measures, options) {
    const turn = ++latest;
    const query = baseline.value ? `?compare=${baseline.value}` : "";
    loadedAt = Infinity;
    try {
      const report = await json(measures ? "POST" : "GET", `${path}/profile${query}`, options);
      if (turn !== latest) return;
      shown.source = report.source;
      live.hidden = !isMeasured();
      trace.hidden = !report.runs;
      refill(summary, report.runs && describe(report));
      refill(results, report.runs ? cards(report) : noSamples(canMeasure));
      fill(outlet);
    } finally {
      if (turn === latest) loadedAt = Date.now();
    }
  }
  const showProblem = (error) => fill(outlet, problem(error));
  const live = action("button", "Live samples", outlet, () => load(false));
  const measure = action("button.primary", "Measure now", outlet, () => load(true));
  const trace = action("button", "Download trace", outlet, async () => {
    const { body } = await call("GET", `${path}/profile?format=chrome&source=${shown.source}`);
    save(body, `${model.name}-${model.version}.trace.json`);
  });
  trace.title = "A Chrome trace, which Perfetto opens";
  live.hidden = trace.hidden = true;
  baseline.onchange = () => load(isMeasured()).catch(showProblem);

  function update(isOpening, versions) {
    const others = versions.filter((each) => each.state === "READY" && each.version !== model.version);
    const options = others.map(({ version }) => [version, `Against version ${version}`]);
    setOptions(baseline, [["", "Compare with…"], ...options]);
    baseline.hidden = !others.length;
    const isStale = Date.now() - loadedAt > (isOpening ? 0 : REFRESH_MS);
    if (isStale && !isMeasured()) load(false, { background: true }).catch(showProblem);
  }

  const toolbar = h("div.toolbar", summary, baseline, live, trace, canMeasure && measure);
  return { element: h("div", toolbar, outlet, results), update };
}

function describe(report) {
  const source = `${report.runs} ${report.source === "live" ? "sampled" : "measured"} runs`;
  return [
    h("strong", `${duration(report.run_seconds / report.runs)} a run`),
    ` on ${report.device}, batch size ${number(report.batch_rows)}, from ${source}`,
    h("small.line", TIMINGS[report.timing]),
  ];
}

function noSamples(canMeasure) {
  const hint = `Samples are taken from live requests. Send some${canMeasure ? ", or measure the example now" : ""}.`;
  return h("div.card.empty", h("h2", "No samples yet"), h("p", hint));
}

const card = (name, title, ...content) => h(`section.card.${name}`, h("h2", title), content);

const opType = (row) => [row.op_type, row.category !== "compute" && h(`span.tag.${row.category}`, row.category)];

function cards({ source, runs, ops, nodes, comparison }) {
  const cost = (row, rows) => [
    bar(row.share / (rows[0].share || 1), row.category),
    percent(row.share),
    duration(row.seconds / runs),
  ];
  const opRows = ops.map((op) => [opType(op), ...cost(op, ops), number(op.calls / runs)]);
  const nodeRows = nodes.slice(0, SLOWEST_NODES).map((node) => [
    h("code", { title: `${node.name} on ${node.provider}` }, node.original_nodes.slice(0, 3).join(" + ") || node.name),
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
