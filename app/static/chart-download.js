// Downloads a chart, with its title and legend, as an SVG file that needs no stylesheet.

import { saveBlob } from "./save-blob.js";

const SHAPE_PROPERTIES = [
  "fill",
  "fill-opacity",
  "opacity",
  "stroke",
  "stroke-dasharray",
  "stroke-linecap",
  "stroke-linejoin",
  "stroke-width",
];
const TEXT_PROPERTIES = ["fill", "font-size"];
const FONT_FAMILY = "Helvetica, Arial, sans-serif";
const [MARGIN, LINE_HEIGHT, SWATCH_WIDTH, LEGEND_GAP] = [8, 18, 32, 16];

function appendElement(parent, tag, attributes, text) {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text) element.textContent = text;
  return element;
}

// Uses presentation attributes, which the site's content security policy allows, unlike `style`.
function inlineStyles(svg) {
  const elements = [...svg.querySelectorAll("g, path, polygon, circle, text")];
  for (const element of elements) {
    const style = getComputedStyle(element);
    for (const name of { g: ["opacity"], text: TEXT_PROPERTIES }[element.tagName] ??
      SHAPE_PROPERTIES) {
      element.setAttribute(name, style.getPropertyValue(name).replaceAll("px", ""));
    }
  }
}

// Appends the legend's items in rows below `top`, and returns the bottom of the last row.
function appendLegend(svg, items, width, top) {
  let [x, y] = [MARGIN, top];
  for (const item of items) {
    const swatch = item.querySelector("svg");
    const group = appendElement(svg, "g", {});
    appendElement(group, "g", { class: swatch.getAttribute("class") }).append(...swatch.children);
    const label = appendElement(group, "text", { x: SWATCH_WIDTH - 13, y: 4 });
    label.textContent = item.querySelector("bdi").textContent;
    const itemWidth = SWATCH_WIDTH + label.getComputedTextLength();
    if (y === top || x + itemWidth > width) [x, y] = [MARGIN, y + LINE_HEIGHT];
    group.setAttribute("transform", `translate(${x + 13} ${y})`);
    x += itemWidth + LEGEND_GAP;
  }
  return y;
}

function serializeChart(figure, title) {
  const copy = figure.cloneNode(true);
  const svg = copy.querySelector(".chart");
  const legendItems = (copy.querySelector("template")?.content ?? copy).querySelectorAll("li");
  const { width, height } = svg.viewBox.baseVal;
  const container = Object.assign(document.createElement("div"), { className: "print-palette" });
  document.body.appendChild(container).append(svg);
  svg.setAttribute("font-family", FONT_FAMILY);
  appendElement(svg, "text", { x: MARGIN, y: -MARGIN, "font-weight": "bold" }, title);
  const bottom = appendLegend(svg, legendItems, width, height) + MARGIN;
  inlineStyles(svg);
  // A long title or label widens the image.
  const bounds = svg.getBBox();
  const top = -LINE_HEIGHT - MARGIN;
  const box = {
    x: -MARGIN,
    y: top,
    width: Math.ceil(Math.max(width, bounds.x + bounds.width)) + 2 * MARGIN,
    height: bottom - top + MARGIN,
  };
  container.remove();
  svg.prepend(appendElement(svg, "rect", { ...box, fill: "#fff" }));
  svg.setAttribute("viewBox", Object.values(box).join(" "));
  for (const side of ["width", "height"]) svg.setAttribute(side, box[side]);
  return new XMLSerializer().serializeToString(svg);
}

// The listener is on the document, because a training run's page replaces its charts.
document.addEventListener("click", ({ target }) => {
  const figure = target.closest(".chart-download")?.closest("figure");
  if (!figure) return;
  const title = figure.querySelector("figcaption").textContent;
  const blob = new Blob([serializeChart(figure, title)], { type: "image/svg+xml" });
  saveBlob(blob, title.toLowerCase().match(/[\p{L}\p{N}]+/gu)?.join("-") ?? "chart");
});
