// The viewer's entry point: loads windows, holds the view state and connects the controls.

import { DEFAULT_ORBIT, moveOrbit } from "./camera.js";
import { createFutureSelector } from "./future-selector.js";
import { createClip, withFuture } from "./clip.js";
import { addInputListeners } from "./gestures.js";
import { showLegend } from "./legend.js";
import { getElement, showError, root } from "./dom.js";
import { getScreenPalette } from "./palette.js";
import { drawView, getFutureCells } from "./panes.js";
import { initWindowSelector } from "./window-selector.js";
import { createPlayback } from "./playback.js";
import { initExportButtons } from "./export-buttons.js";
import { fetchJson } from "./fetch-json.js";
import { computeBounds } from "./bounds.js";
import { createSteering } from "./steering.js";

const canvas = getElement("canvas");
const context = canvas.getContext("2d");
const ids = root.dataset.ids.split(",");
const query = new URLSearchParams(root.dataset.columnQuery);
for (const id of ids) query.append("id", id);
const view = {
  clip: null,
  frame: 0,
  orbit: DEFAULT_ORBIT,
  layout: "overlay",
  // The index of the method whose futures are selected, steered and shown in the grid.
  methodIndex: 0,
  hidden: new Set(),
  palette: getScreenPalette(),
};
const playback = createPlayback((frame) => frame === view.frame || updateView({ frame }));
const futureSelector = createFutureSelector(selectFuture);
const steering = createSteering(showSteered);
const getCanvasSize = () => ({ width: canvas.clientWidth, height: canvas.clientHeight });
let drawRequest = null;
let loadController = null;

function draw() {
  drawRequest = null;
  const size = getCanvasSize();
  for (const side of ["width", "height"]) {
    const pixels = Math.round(size[side] * devicePixelRatio);
    if (canvas[side] !== pixels) canvas[side] = pixels;
  }
  context.reset();
  context.scale(canvas.width / size.width, canvas.height / size.height);
  if (view.clip) drawView(context, size, view);
}

function updateView(changes) {
  Object.assign(view, changes);
  drawRequest ??= requestAnimationFrame(draw);
}

const fetchWindows = (path, signal) => fetchJson(`${root.dataset.api}${path}?${query}`, { signal });

// Replace the clip instead of mutating it, because a video export may still be using it.
function playFuture(sample, motion) {
  const { clip, methodIndex } = view;
  const methods = clip.methods.with(
    methodIndex,
    withFuture(clip.methods[methodIndex], sample, motion),
  );
  updateView({ clip: { ...clip, methods } });
}

function showSteered(motion) {
  playFuture(view.clip.methods[view.methodIndex].sample, motion);
  playback.revealFuture();
  draw();
}

function updateFutureControls() {
  const method = view.clip?.stochastic ? view.clip.methods[view.methodIndex] : null;
  futureSelector.show(method);
  steering.setTarget(method, view.clip?.windowKey);
}

function selectFuture(sample) {
  playFuture(sample);
  playback.revealFuture();
  updateFutureControls();
}

function tap(x, y) {
  if (!view.clip || view.layout !== "futures") return;
  const sample = getFutureCells(view, getCanvasSize()).findIndex(
    (box) => x >= box.x && x < box.x + box.width && y >= box.y && y < box.y + box.height,
  );
  if (sample >= 0 && sample !== view.clip.methods[view.methodIndex].sample) selectFuture(sample);
}

function showClip(clip) {
  view.clip = clip;
  playback.load(clip);
  updateFutureControls();
  getElement("controls").disabled = !clip;
  getElement("legend").hidden = !clip;
  canvas.ariaBusy = false;
  draw();
}

async function loadWindow(listing, scene, { index, id }) {
  if (loadController) showError("");
  loadController?.abort();
  const { signal } = (loadController = new AbortController());
  canvas.ariaBusy = true;
  try {
    const motion = await fetchWindows(`/${encodeURIComponent(scene.name)}/${index}`, signal);
    signal.throwIfAborted();
    const clip = createClip(listing, motion);
    clip.bounds = computeBounds(clip);
    clip.caption = `${root.dataset.caption} · ${scene.title} · window ${id}`;
    clip.windowKey = { scene: scene.name, index };
    clip.fileName = `motion-${scene.name}-${index}`;
    showLegend(clip, view.hidden, updateView);
    showClip(clip);
    root.dataset.window = `${scene.name}/${index}`;
  } catch (error) {
    if (signal.aborted) return;
    // Clear the previous window, which no longer matches the controls.
    showClip(null);
    delete root.dataset.window;
    showError(error.message);
  }
}

function initialize(listing) {
  if (listing.samples) {
    for (const control of root.querySelectorAll("[data-stochastic]")) control.hidden = false;
    getElement("layouts").hidden = false;
    getElement("method").append(...listing.entries.map(({ label }) => new Option(label)));
    canvas.classList.add("stochastic");
  }
  initWindowSelector(listing, (...selection) => loadWindow(listing, ...selection));
}

getElement("method").onchange = () => {
  // Discard the steering of the previously selected method.
  playFuture(view.clip.methods[view.methodIndex].sample);
  updateView({ methodIndex: getElement("method").selectedIndex });
  updateFutureControls();
};

const layoutButtons = root.querySelectorAll("[data-layout]");
for (const button of layoutButtons) {
  button.onclick = () => {
    const { layout } = button.dataset;
    for (const other of layoutButtons) other.ariaPressed = other === button;
    canvas.style.setProperty("--panes", layout === "side-by-side" ? ids.length : 1);
    canvas.classList.toggle("grid-of-futures", layout === "futures");
    updateView({ layout });
  };
}

// Redraws when devicePixelRatio changes, which does not trigger the ResizeObserver.
function watchPixelRatio() {
  const mediaQuery = matchMedia(`(resolution: ${devicePixelRatio}dppx)`);
  mediaQuery.addEventListener("change", watchPixelRatio, { once: true });
  updateView();
}

const move = (change) => updateView({ orbit: moveOrbit(view.orbit, change) });
const reset = () => updateView({ orbit: DEFAULT_ORBIT });
getElement("reset").onclick = reset;
const { togglePlay, step } = playback;
addInputListeners(canvas, { move, reset, togglePlay, step, tap, stepFuture: futureSelector.step });
initExportButtons(view);
watchPixelRatio();
new ResizeObserver(draw).observe(canvas);
matchMedia("(prefers-color-scheme: dark)").onchange = () =>
  updateView({ palette: getScreenPalette() });

fetchWindows("")
  .then(initialize)
  .catch((error) => showError(error.message));
