// Shows a reply: where its time went, and its outputs.

import { bar, h } from "./dom.js";
import { duration, number, shape } from "./format.js";
import { extremes } from "./tensors.js";

const PREVIEW_CHARS = 360;

/** The stages of a Server-Timing header follow one another, so each bar begins where the last one ended. */
export function stages(header) {
  const found = [...(header ?? "").matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, ms]) => [name, ms / 1000]);
  const { total, ...timed } = Object.fromEntries(found);
  if (!total) return null;
  const other = Math.max(0, Object.values(timed).reduce((rest, seconds) => rest - seconds, total));
  let elapsed = 0;
  const rows = Object.entries({ ...timed, other, total }).map(([name, seconds]) => {
    const drawn = bar(seconds / total, { run: "compute", total: "baseline" }[name] ?? "layout");
    if (name !== "total") drawn.firstChild.style.marginLeft = `${(100 * elapsed) / total}%`;
    elapsed += seconds;
    const title = name === "other" ? "Mostly passing the request to the device's process and back" : "";
    return [h("dt", { title }, name), h("dd", drawn), h("dd", duration(seconds))];
  });
  return h("dl.stages", rows);
}

export function output({ name, datatype, shape: sizes, data }) {
  const heading = h("div.tensor", h("code", name), h("small", `${datatype} ${shape(sizes)}`));
  if (data === undefined) return h("div.output", heading, h("small.line", "Sent in binary."));
  const isCut = data.length > PREVIEW_CHARS;
  let preview = data.slice(0, PREVIEW_CHARS);
  if (datatype !== "BYTES") preview = (isCut ? preview.replace(/[^,]*$/, "") : preview).replaceAll(",", ", ");
  const hasRange = /^(FP|BF)/.test(datatype) && data.includes(",");
  return h("div.output", heading, h("pre", `[${preview}${isCut ? "…" : "]"}`), hasRange && range(data));
}

/** The one prediction of a reply. It stays text, because JSON.parse refuses NaN and rounds 64-bit integers. */
export function prediction(text) {
  const value = text.match(/"predictions":\s*\[(.*)\]/s)[1];
  return h("div.output", h("pre", value.length > PREVIEW_CHARS ? `${value.slice(0, PREVIEW_CHARS)}…` : value));
}

/** Shows `[label, score]` pairs. */
export function ranking(pairs) {
  const row = ([label, score]) => [h("dt", String(label)), h("dd", bar(score)), h("dd", score?.toFixed(4))];
  return h("dl.ranking", pairs.map(row));
}

function range(data) {
  const { low, high, highAt, nonFinite } = extremes(data);
  return h(
    "small.line",
    highAt >= 0 && `From ${low} to ${high}, the largest at index ${highAt}. `,
    nonFinite && h("span.worse", `${number(nonFinite)} not finite.`),
  );
}
