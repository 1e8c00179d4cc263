// Draws text on a canvas, with truncation and wrapping.

export function setFont(context, palette, { size = 13, bold = false, colour, align = "left" }) {
  context.font = `${bold ? 600 : 400} ${size}px ${palette.font}`;
  context.fillStyle = palette[colour ?? (bold ? "text" : "muted")];
  context.textAlign = align;
  context.textBaseline = "middle";
}

// Returns the longest prefix of `text` that fits in `width`, without splitting a code point.
function getFittingPrefix(context, text, width) {
  const characters = [...text];
  while (characters.length && context.measureText(characters.join("")).width > width)
    characters.pop();
  return characters.join("");
}

// Draws `text`, truncated to `width` with an ellipsis, and returns the width drawn.
export function drawText(context, text, x, y, width) {
  const fits = context.measureText(text).width <= width;
  const availableWidth = width - context.measureText("…").width;
  const truncated = fits ? text : `${getFittingPrefix(context, text, availableWidth)}…`;
  context.fillText(truncated, x, y);
  return context.measureText(truncated).width;
}

export function wrapText(context, text, width) {
  const prefix = getFittingPrefix(context, text, width);
  if (prefix === text) return [text];
  const end = prefix.lastIndexOf(" ") > 0 ? prefix.lastIndexOf(" ") : prefix.length;
  return [text.slice(0, end), ...wrapText(context, text.slice(end).trim(), width)];
}

// Draws a track's colour, label and `note` on one line.
export function drawLegendItem(context, palette, track, note, { x, y, width }) {
  context.beginPath();
  context.arc(x + 5, y, 5, 0, 2 * Math.PI);
  context.fillStyle = palette[track.key];
  context.fill();
  setFont(context, palette, {});
  const noteWidth = note ? context.measureText(note).width + 8 : 0;
  setFont(context, palette, { bold: true });
  const nameWidth = drawText(context, track.label, x + 16, y, width - 16 - noteWidth);
  setFont(context, palette, {});
  context.fillText(note, x + 24 + nameWidth, y);
}
