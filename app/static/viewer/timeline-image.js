// Exports an image like a paper's qualitative figure: one row per track and one column per time.

import { formatEndTime, formatTime } from "./clip.js";
import { drawPane } from "./drawing.js";
import { setFont } from "./canvas-text.js";
import { getPrintPalette } from "./palette.js";
import { getVisibleTracks } from "./panes.js";
import { createImageGrid } from "./image-grid.js";

const CELL = { width: 320, height: 210 };
const GUTTER = 8;

export function createTimelineImage(view) {
  const { clip, orbit } = view;
  const palette = getPrintPalette();
  const rows = [clip.truth, ...getVisibleTracks(view, clip.methods)].filter(Boolean);
  const last = Math.max(...rows.map((track) => track.last));
  const frames = [0, 1, 2, 3, 4].map((column) => Math.ceil((column * last) / 4));
  const layout = { rows, columns: frames.length, referenceColumns: 1, cell: CELL };
  const imageGrid = createImageGrid({ palette, caption: clip.caption, ...layout });
  const { context } = imageGrid;

  frames.forEach((frame, column) => {
    imageGrid.drawHeading(column ? formatTime(clip, frame) : "Input", column);
    rows.forEach((track, row) => {
      const { x, y, width, height } = imageGrid.getCellBox(row, column);
      if (frame <= track.last) {
        const box = { x: x + GUTTER, y, width: width - 2 * GUTTER, height };
        drawPane(context, box, { clip, orbit, frame, palette }, [track]);
      } else {
        setFont(context, palette, { align: "center" });
        context.fillText(`Prediction ${formatEndTime(clip, track)}`, x + width / 2, y + height / 2);
      }
    });
  });
  return imageGrid.toBlob();
}
