// Exports an image for stochastic methods: the start pose, true end pose and predicted end poses.

import { formatTime } from "./clip.js";
import { drawThumbnail, createThumbnailCamera } from "./thumbnails.js";
import { getPrintPalette } from "./palette.js";
import { getVisibleTracks } from "./panes.js";
import { createImageGrid } from "./image-grid.js";

const CELL = { width: 140, height: 200 };
const MAX_SAMPLES = 10;
const PADDING = 6;

// Returns the best and the selected sample, then the first ones, to avoid cherry-picking.
function selectSamples({ futures, best, sample }) {
  const candidates = new Set([best ?? sample, sample, ...futures.keys()]);
  return [...candidates].slice(0, MAX_SAMPLES).sort((a, b) => a - b);
}

export function createEndPoseImage(view) {
  const { clip, orbit } = view;
  const palette = getPrintPalette();
  const rows = getVisibleTracks(view, clip.methods);
  const referenceTracks = [clip.observed, clip.truth].filter(Boolean);
  const maxSampleCount = Math.max(...rows.map((method) => selectSamples(method).length));
  const layout = {
    rows,
    columns: referenceTracks.length + maxSampleCount,
    referenceColumns: referenceTracks.length,
    cell: CELL,
  };
  const imageGrid = createImageGrid({ palette, caption: clip.caption, ...layout });
  const size = { width: CELL.width, height: CELL.height - 2 * PADDING };
  const camera = createThumbnailCamera(view, size);

  function drawCell(row, column, track, sample) {
    const { x, y } = imageGrid.getCellBox(row, column);
    const frameView = { clip, orbit, palette, frame: track.last };
    drawThumbnail(
      imageGrid.context,
      { x, y: y + PADDING, ...size },
      camera,
      frameView,
      [track],
      sample,
    );
  }

  referenceTracks.forEach((_, column) =>
    imageGrid.drawHeading(["Start", "True end"][column], column),
  );
  const time = formatTime(clip, clip.last);
  imageGrid.drawHeading(
    maxSampleCount > 1 ? `Predicted end poses at ${time}` : time,
    referenceTracks.length,
    maxSampleCount,
  );
  rows.forEach((method, row) => {
    referenceTracks.forEach((track, column) => drawCell(row, column, track));
    selectSamples(method).forEach((sample, i) =>
      drawCell(row, referenceTracks.length + i, method, sample),
    );
  });
  return imageGrid.toBlob();
}
