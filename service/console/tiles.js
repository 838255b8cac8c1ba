// The figures of a version's live traffic.

import { h, tile } from "./dom.js";
import { duration, known, number } from "./format.js";

const SVG = "http://www.w3.org/2000/svg";

/** `traffic` is missing while the version or the server is away. */
export function trafficTiles(traffic) {
  const { rate, rates = [], latency, queued, rowsPerRun, requests, failures } = traffic ?? {};
  return [
    tile("Requests a second", known(rate, number), sparkline(rates)),
    tile("Mean latency", known(latency, duration), h("small", `${known(queued, duration)} in the queue`)),
    tile("Rows a run", known(rowsPerRun, number), h("small", "mean batch size")),
    tile("Answered", known(requests, number), h(failures ? "small.worse" : "small", `${known(failures, number)} failed`)),
  ];
}

function sparkline(values) {
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS(SVG, tag));
  const top = Math.max(...values) || 1;
  const points = values.map((value, index) => `${(100 * index) / (values.length - 1 || 1)},${19 - (18 * value) / top}`);
  svg.setAttribute("viewBox", "0 0 100 20");
  svg.setAttribute("preserveAspectRatio", "none");
  line.setAttribute("points", points.join(" "));
  svg.append(line);
  return svg;
}
