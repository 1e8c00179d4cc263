// Exports one playback of a view as a video, with its legend and caption, using a separate canvas.

import { formatTime, formatTrackNote } from "./clip.js";
import { setFont, drawText, drawLegendItem } from "./canvas-text.js";
import { drawView, getVisibleTracks } from "./panes.js";
import { HOLD_MS } from "./playback.js";

// Plain "video/mp4" may contain VP9, which fewer players support than H.264.
const MIME_TYPES = ["video/mp4;codecs=avc1", "video/mp4", "video/webm"];
const [WIDTH, HEIGHT, SCALE] = [1024, 576, 1.25];
const [MARGIN, LINE_HEIGHT, LEGEND_COLUMNS] = [16, 22, 3];
const FRAME_MS = 1000 / 30;

function drawFrame(context, view) {
  const { clip, frame, palette } = view;
  const tracks = getVisibleTracks(view, [clip.observed, clip.truth, ...clip.methods]);
  const top = HEIGHT - MARGIN - (Math.ceil(tracks.length / LEGEND_COLUMNS) + 1) * LINE_HEIGHT;
  drawView(context, { width: WIDTH, height: top }, view);
  context.fillStyle = palette.page;
  context.fillRect(0, top, WIDTH, HEIGHT - top);
  context.fillStyle = palette.line;
  context.fillRect(0, top, WIDTH, 1);

  const columnWidth = (WIDTH - MARGIN) / LEGEND_COLUMNS;
  tracks.forEach((track, i) => {
    drawLegendItem(context, palette, track, formatTrackNote(clip, track), {
      x: MARGIN + (i % LEGEND_COLUMNS) * columnWidth,
      y: top + (Math.floor(i / LEGEND_COLUMNS) + 0.9) * LINE_HEIGHT,
      width: columnWidth - MARGIN,
    });
  });
  setFont(context, palette, { size: 12 });
  drawText(context, clip.caption, MARGIN, HEIGHT - MARGIN, WIDTH - 140);
  setFont(context, palette, { bold: true, align: "right" });
  context.fillText(formatTime(clip, frame), WIDTH - MARGIN, HEIGHT - MARGIN);
}

export async function recordVideo(view, speed) {
  const { first, last, frameMs } = view.clip;
  const canvas = document.createElement("canvas");
  Object.assign(canvas, { width: WIDTH * SCALE, height: HEIGHT * SCALE });
  const context = canvas.getContext("2d");
  context.scale(SCALE, SCALE);
  drawFrame(context, { ...view, frame: first });

  const mimeType = MIME_TYPES.find((type) => MediaRecorder.isTypeSupported(type));
  const stream = canvas.captureStream();
  const recorder = new MediaRecorder(stream, { mimeType, videoBitsPerSecond: 6e6 });
  const recorded = new Promise((resolve) => (recorder.ondataavailable = resolve));
  recorder.start();
  const startTime = performance.now();
  const duration = ((last - first) * frameMs) / speed + HOLD_MS;
  for (let elapsed = 0; elapsed < duration; elapsed = performance.now() - startTime) {
    const nextFrame = new Promise((resolve) => setTimeout(resolve, FRAME_MS));
    drawFrame(context, { ...view, frame: Math.min(last, first + (elapsed * speed) / frameMs) });
    await nextFrame;
  }
  recorder.stop();
  const { data } = await recorded;
  stream.getTracks().forEach((track) => track.stop());
  if (data.size === 0) throw new Error("This browser could not record the video.");
  return data;
}
