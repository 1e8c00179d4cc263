// Canvas colours, keyed by CSS variable name. A track's `key` is the name of its colour.

import { root } from "./dom.js";

const SERIES = Array.from({ length: 6 }, (_, i) => `series-${i}`);
const PRINT = {
  page: "#fff",
  line: "#dfe3ec",
  text: "#171b2b",
  muted: "#5a6278",
  success: "#0d6a41",
  "success-tint": "#e1f5ea",
  floor: "#eef0f6",
  grid: "#b4bbcf",
  observed: "#4a5268",
  truth: "#858da3",
};

function readCssVariables(names, prefix) {
  const style = getComputedStyle(root);
  const colours = names.map((name) => [name, style.getPropertyValue(prefix + name)]);
  return { ...Object.fromEntries(colours), font: style.fontFamily };
}

export const getScreenPalette = () => readCssVariables([...Object.keys(PRINT), ...SERIES], "--");
export const getPrintPalette = () => ({ ...PRINT, ...readCssVariables(SERIES, "--print-") });
