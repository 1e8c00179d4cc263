// Lays out a view as one pane for all methods, one pane per method or track, or a grid of futures.

import { fitToBox, DEFAULT_ORBIT } from "./camera.js";
import { formatEndTime, formatFutureName } from "./clip.js";
import { drawPane } from "./drawing.js";
import { drawThumbnail, createThumbnailCamera, NUMBER_HEIGHT } from "./thumbnails.js";
import { drawLegendItem } from "./canvas-text.js";

const TITLE_HEIGHT = 28;
const GRID_MARGIN = 6;

export const getVisibleTracks = ({ hidden }, tracks) =>
  tracks.filter((track) => track && !hidden.has(track.key));

// Returns `count` boxes, in the grid layout that shows `bounds` at the largest scale.
function computeGridCells(bounds, count, { width, height }, titleHeight) {
  const grids = Array.from({ length: count }, (_, i) => {
    const size = { width: width / (i + 1), height: height / Math.ceil(count / (i + 1)) };
    const { focal } = fitToBox(bounds, DEFAULT_ORBIT, {
      ...size,
      height: size.height - titleHeight,
    });
    return { columns: i + 1, size, focal };
  });
  const { columns, size } = grids.reduce((a, b) => (b.focal > a.focal ? b : a));
  return grids.map((_, i) => ({
    ...size,
    x: (i % columns) * size.width,
    y: Math.floor(i / columns) * size.height,
  }));
}

// Returns the grid box of each future of the selected method.
export function getFutureCells({ clip, methodIndex }, { width, height }) {
  const size = { width: width - 2 * GRID_MARGIN, height: height - TITLE_HEIGHT - GRID_MARGIN };
  const { futures } = clip.methods[methodIndex];
  return computeGridCells(clip.bounds, futures.length, size, NUMBER_HEIGHT).map((cell) => ({
    ...cell,
    x: cell.x + GRID_MARGIN,
    y: cell.y + TITLE_HEIGHT,
  }));
}

function describeFuture(track) {
  if (track.futures.length === 1) return "one future";
  const dashed = track.best !== null && track.best !== track.sample;
  return `future ${formatFutureName(track, track.sample)}${dashed ? " · best dashed" : ""}`;
}

function drawTitle(context, palette, track, note, { x, y, width }) {
  drawLegendItem(context, palette, track, note, { x: x + 12, y: y + 16, width: width - 24 });
}

function drawGrid(context, area, view) {
  const method = view.clip.methods[view.methodIndex];
  const boxes = getFutureCells(view, area);
  const camera = createThumbnailCamera(view, boxes[0]);
  const visibleTracks = getVisibleTracks(view, [view.clip.truth, method]);
  boxes.forEach((box, sample) => {
    const isSelected = boxes.length > 1 && sample === method.sample;
    drawThumbnail(context, box, camera, view, visibleTracks, sample, isSelected);
  });
  const note = boxes.length === 1 ? "one future" : `${boxes.length} futures`;
  drawTitle(context, view.palette, method, note, area);
}

function drawOverlay(context, area, view) {
  const { clip, methodIndex, palette } = view;
  const [ghostTrack] = clip.stochastic ? getVisibleTracks(view, [clip.methods[methodIndex]]) : [];
  const top = clip.stochastic ? TITLE_HEIGHT : 0;
  const box = { ...area, y: top, height: area.height - top };
  drawPane(context, box, view, getVisibleTracks(view, [clip.truth, ...clip.methods]), ghostTrack);
  if (ghostTrack) drawTitle(context, palette, ghostTrack, describeFuture(ghostTrack), area);
}

function drawBesideTruth(context, size, view) {
  const { clip, palette } = view;
  const tracks = getVisibleTracks(view, [...clip.methods, clip.truth]);
  computeGridCells(clip.bounds, tracks.length, size, TITLE_HEIGHT).forEach((cell, i) => {
    const track = tracks[i];
    const box = { ...cell, y: cell.y + TITLE_HEIGHT, height: cell.height - TITLE_HEIGHT };
    drawPane(context, box, view, [track]);
    const note = track.futures?.length > 1 ? `best of ${track.futures.length} futures` : "";
    drawTitle(context, palette, track, note, cell);
  });
}

export function drawView(context, size, view) {
  const { clip, frame, palette } = view;
  const [truth, methods] = [
    getVisibleTracks(view, [clip.truth]),
    getVisibleTracks(view, clip.methods),
  ];
  context.fillStyle = palette.page;
  context.fillRect(0, 0, size.width, size.height);
  const area = { x: 0, y: 0, ...size };
  if (view.layout === "beside-truth") return drawBesideTruth(context, size, view);
  if (view.layout === "futures") return drawGrid(context, area, view);
  if (view.layout === "overlay" || methods.length === 0) return drawOverlay(context, area, view);
  computeGridCells(clip.bounds, methods.length, size, TITLE_HEIGHT).forEach(
    ({ x, y, width, height }, i) => {
      const method = methods[i];
      const box = { x, y: y + TITLE_HEIGHT, width, height: height - TITLE_HEIGHT };
      drawPane(context, box, view, [...truth, method], clip.stochastic && method);
      const endNote = frame > method.last ? formatEndTime(clip, method) : "";
      const note = clip.stochastic ? describeFuture(method) : endNote;
      drawTitle(context, palette, method, note, { x, y, width });
      context.fillStyle = palette.line;
      if (x + width < size.width - 1) context.fillRect(x + width - 1, y, 1, height);
      if (y + height < size.height - 1) context.fillRect(x, y + height - 1, width, 1);
    },
  );
}
