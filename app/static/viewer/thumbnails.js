// Draws skeleton thumbnails, simple enough for fifty per frame, and their borders.

import { createCamera } from "./camera.js";
import { formatFutureName, isStretched, getPoseAt } from "./clip.js";
import { projectBones, projectHead, strokeSegments } from "./drawing.js";
import { setFont } from "./canvas-text.js";

const BONE_M = 0.042;
const HEAD_M = 0.15;
const FLOOR_M = 0.5;
const INSET = 2;
export const NUMBER_HEIGHT = 12;

function traceBorder(context, { width, height }) {
  context.beginPath();
  context.roundRect(INSET, INSET, width - 2 * INSET, height - 2 * INSET, 7);
}

function drawFloor(context, camera, { clip, orbit, palette }) {
  const { x, y, perMetre } = camera.point([0, 0, clip.bounds.floor]);
  // An empty box gives a negative scale, and ellipse() throws on a negative radius.
  const radius = Math.max(0, FLOOR_M * perMetre);
  context.beginPath();
  context.ellipse(x, y, radius, radius * Math.sin(orbit.pitch), 0, 0, 2 * Math.PI);
  context.fillStyle = palette.grid;
  context.globalAlpha = 0.22;
  context.fill();
}

function drawPose(context, camera, { skeleton, bounds }, { pose, colour, ghost }) {
  const { perMetre } = camera.point(bounds.centre);
  const isTranslucent = ghost || isStretched(skeleton, pose);
  const width = Math.max(1, BONE_M * perMetre * (isTranslucent ? 0.5 : 1));
  strokeSegments(
    context,
    projectBones(camera, skeleton, pose),
    width,
    colour,
    isTranslucent ? 0.6 : 1,
  );
  const head = projectHead(camera, skeleton, pose);
  if (head && !isTranslucent) strokeSegments(context, [head], HEAD_M * perMetre, colour, 1);
}

// Returns the poses of `tracks` to draw in the thumbnail of future `sample`.
function getStyledPoses({ clip, frame, palette }, tracks, sample) {
  return (frame > 0 ? tracks : [clip.observed]).flatMap((track) => {
    const stylePose = (poses, ghost) => ({
      pose: getPoseAt(track, poses, frame),
      colour: palette[track.key],
      ghost,
    });
    if (!track.futures) return stylePose(track.persons[0], frame > 0 && tracks.length > 1);
    const steered = track.steered && sample === track.sample;
    const future = stylePose(track.futures[sample], steered);
    return steered ? [future, stylePose(track.persons[0], false)] : future;
  });
}

// The camera is for a box at the origin, so that all thumbnails of one size can share it.
export const createThumbnailCamera = ({ clip, orbit }, { width, height }) =>
  createCamera(clip.bounds, orbit, {
    x: 0,
    y: NUMBER_HEIGHT,
    width,
    height: height - NUMBER_HEIGHT,
  });

export function drawThumbnail(context, box, camera, view, tracks, sample, outlined) {
  const { clip, palette } = view;
  const method = tracks.find(({ futures }) => futures?.length > 1);
  // A steered future differs from the one that was scored, so it is not marked as the best.
  const best = method && sample === method.best && !(method.steered && sample === method.sample);
  context.save();
  context.translate(box.x, box.y);
  if (best || outlined) {
    traceBorder(context, box);
    context.fillStyle = palette["success-tint"];
    if (best) context.fill();
    context.lineWidth = outlined ? 2 : 1;
    context.strokeStyle = outlined ? palette.text : palette.success;
    context.stroke();
  }
  context.beginPath();
  context.rect(0, 0, box.width, box.height);
  context.clip();
  context.lineCap = "round";
  drawFloor(context, camera, view);
  for (const pose of getStyledPoses(view, tracks, sample)) drawPose(context, camera, clip, pose);
  if (method) {
    context.globalAlpha = 1;
    setFont(context, palette, { size: 11, bold: best, colour: best ? "success" : "muted" });
    context.fillText(formatFutureName(method, sample), 6, 11, box.width - 12);
  }
  context.restore();
}
