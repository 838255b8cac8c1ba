// The optimised graph, as the server draws it.

import { call } from "./api.js";
import { action, fill, h, save } from "./dom.js";
import { feed } from "./feed.js";

// A drawing that would shrink to less than this is shown at its actual size, so that its text can be read.
const SMALLEST_SCALE = 0.85;

export function graphTab(path, model, shown) {
  const canvas = h("div.card.graph", { tabIndex: 0 }, h("p", "Drawing…"));
  let svgText = "";

  function show(text) {
    const isFirst = !svgText;
    svgText = text;
    // The SVG is inline, for tooltips and text search. The Content-Security-Policy blocks any script in it.
    const drawing = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
    fill(canvas, drawing);
    const isTooWide = canvas.clientWidth < SMALLEST_SCALE * drawing.getAttribute("width");
    setZoom(isFirst ? isTooWide : canvas.classList.contains("actual"));
    download.hidden = false;
  }
  function setZoom(isActual) {
    canvas.classList.toggle("actual", isActual);
    // The first node is put in the middle. The boxes of inputs have another corner radius.
    const [node, view] = [canvas.querySelector("rect[rx='6']") ?? canvas, canvas].map((each) => each.getBoundingClientRect());
    canvas.scrollLeft += node.left - view.left - (view.width - node.width) / 2;
    fill(zoom, isActual ? "Fit to width" : "Actual size");
  }
  const read = async (...request) => (await call(...request)).body.text();
  const drawings = feed(() => `${path}/graph?format=svg&source=${shown.source}`, show, { everyMs: Infinity, read });

  const zoom = h("button", { onclick: () => setZoom(!canvas.classList.contains("actual")) }, "Actual size");
  const redraw = action("button", "Redraw", drawings.outlet, () => drawings.update(true));
  const download = h("button", { hidden: true }, "Download SVG");
  download.onclick = () => save(new Blob([svgText]), `${model.name}-${model.version}.svg`);
  const hint = h("p.grow", "The graph as it runs, after optimisation. Point at a node for its details.");
  const toolbar = h("div.toolbar", hint, zoom, redraw, download);
  return { element: h("div", toolbar, drawings.outlet, canvas), update: drawings.update };
}
