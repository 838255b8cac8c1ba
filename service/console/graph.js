// The optimised graph, as the server draws it.

import { call } from "./api.js";
import { action, fill, h, save } from "./dom.js";

export function graphTab(path, model, shown) {
  const [outlet, canvas] = [h("div"), h("div.card.graph", { tabIndex: 0 }, h("p", "Drawing…"))];
  const fetchDrawing = async () => (await call("GET", `${path}/graph?format=svg&source=${shown.source}`)).body;
  const redraw = action("button", "Redraw", outlet, async () => {
    // The SVG is inline, for tooltips and text search. The Content-Security-Policy blocks any script in it.
    const drawing = new DOMParser().parseFromString(await (await fetchDrawing()).text(), "image/svg+xml");
    fill(canvas, drawing.documentElement);
  });
  const zoom = h("button", "Actual size");
  zoom.onclick = () => fill(zoom, canvas.classList.toggle("actual") ? "Fit to width" : "Actual size");
  const download = action("button", "Download SVG", outlet, async () => {
    save(await fetchDrawing(), `${model.name}-${model.version}.svg`);
  });
  const hint = h("p.grow", "The graph as it runs, after optimisation. Point at a node for its details.");
  return {
    element: h("div", h("div.toolbar", hint, zoom, redraw, download), outlet, canvas),
    update: (isOpening) => isOpening && redraw.click(),
  };
}
