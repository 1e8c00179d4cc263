// The layout of exported images: column headings, one labelled row per track, and a caption.

import { setFont, wrapText, drawText } from "./canvas-text.js";

const SCALE = 2;
const [LABEL_WIDTH, HEADING_HEIGHT, FOOTER_HEIGHT, MARGIN] = [190, 44, 36, 16];
const LINE_HEIGHT = 20;

function drawLabel(context, palette, track, midpoint) {
  const [x, width] = [MARGIN + 12, LABEL_WIDTH - MARGIN - 24];
  setFont(context, palette, { size: 16, bold: true });
  const lines = wrapText(context, track.label, width).slice(0, 8);
  const height = (lines.length + (track.score ? 1 : 0)) * LINE_HEIGHT;
  const lineY = (line) => midpoint - height / 2 + (line + 0.5) * LINE_HEIGHT;
  lines.forEach((line, i) => context.fillText(line, x, lineY(i)));
  setFont(context, palette, {});
  if (track.score) drawText(context, track.score, x, lineY(lines.length), width);
  context.fillStyle = palette[track.key];
  context.fillRect(MARGIN, midpoint - height / 2, 4, height);
}

// A vertical line separates the first `referenceColumns` columns from the predictions.
export function createImageGrid({ palette, caption, rows, columns, referenceColumns, cell }) {
  if (rows.length === 0)
    throw new Error("Select at least one method in the legend to save a picture.");
  const width = LABEL_WIDTH + columns * cell.width + MARGIN;
  const height = HEADING_HEIGHT + rows.length * cell.height + FOOTER_HEIGHT;
  const context = new OffscreenCanvas(width * SCALE, height * SCALE).getContext("2d");
  context.scale(SCALE, SCALE);
  context.fillStyle = palette.page;
  context.fillRect(0, 0, width, height);

  function getCellBox(row, column) {
    return { x: LABEL_WIDTH + column * cell.width, y: HEADING_HEIGHT + row * cell.height, ...cell };
  }

  function drawHeading(text, column, span = 1) {
    setFont(context, palette, { size: 16, bold: true, align: "center" });
    context.fillText(text, LABEL_WIDTH + (column + span / 2) * cell.width, HEADING_HEIGHT / 2 + 2);
  }

  function toBlob() {
    rows.forEach((track, row) => {
      drawLabel(context, palette, track, HEADING_HEIGHT + (row + 0.5) * cell.height);
    });
    context.fillStyle = palette.line;
    for (let row = 0; row <= rows.length; row++) {
      context.fillRect(MARGIN, HEADING_HEIGHT + row * cell.height, width - 2 * MARGIN, 1);
    }
    context.fillRect(
      LABEL_WIDTH + referenceColumns * cell.width,
      HEADING_HEIGHT,
      1,
      rows.length * cell.height,
    );
    setFont(context, palette, { size: 12 });
    drawText(context, caption, MARGIN, height - FOOTER_HEIGHT / 2, width - 2 * MARGIN);
    return context.canvas.convertToBlob();
  }

  return { context, getCellBox, drawHeading, toBlob };
}
