// Draws one pane: the floor, trails, shadows and unselected futures, then skeletons back to front.

import { createCamera } from "./camera.js";
import { hasDiverged, isStretched, getPoseAt, getPosesAt } from "./clip.js";

const BONE_M = 0.04;
const HEAD_M = 0.15;
const [LOW_OPACITY, MEDIUM_OPACITY] = [0.22, 0.7];
// A single person fills the view, so full-width bones would hide the other futures.
const SINGLE_PERSON_WIDTH_SCALE = 0.7;
// Ghosts (unselected futures) are drawn in batches for speed. Overlapping batches show density.
const GHOSTS_PER_STROKE = 5;
// The shadow's angle from the default view in radians, and its length as a fraction of height.
const SHADOW = { azimuth: 2.3, length: 0.45 };

// Gradients interpolate without premultiplied alpha, so they must fade to the same RGB value.
const toTransparent = (colour) => `rgb(from ${colour} r g b / 0)`;

export function strokeSegments(context, segments, width, style, opacity) {
  context.beginPath();
  for (const [from, to] of segments) {
    context.moveTo(from.x, from.y);
    context.lineTo(to.x, to.y);
  }
  context.lineWidth = width;
  context.strokeStyle = style;
  context.globalAlpha = opacity;
  context.stroke();
}

function addFadeStops(gradient, colour, stops) {
  stops.forEach((isOpaque, i) => {
    gradient.addColorStop(i / (stops.length - 1), isOpaque ? colour : toTransparent(colour));
  });
  return gradient;
}

function drawFloor(context, camera, { centre, floor, radius }, orbit, palette) {
  const extent = 1.3 * radius + 1;
  const midpoint = camera.point([centre[0], centre[1], floor]);
  const size = extent * midpoint.perMetre;
  context.save();
  context.transform(size, 0, 0, size * Math.sin(orbit.pitch), midpoint.x, midpoint.y);
  const floorGradient = context.createRadialGradient(0, 0, 0, 0, 0, 1);
  context.fillStyle = addFadeStops(floorGradient, palette.floor, [true, true, false]);
  context.fillRect(-1, -1, 2, 2);
  context.restore();

  const spacing = radius < 4 ? 0.5 : 1;
  for (let line = Math.ceil(-extent / spacing); line < extent / spacing; line++) {
    const offset = line * spacing;
    const fraction = Math.sqrt(Math.max(0, 1 - (offset / extent) ** 2));
    const ends = [-fraction * extent, fraction * extent];
    for (const points of [ends.map((end) => [offset, end]), ends.map((end) => [end, offset])]) {
      const [a, b] = points.map(([x, y]) => camera.point([centre[0] + x, centre[1] + y, floor]));
      const gradient = context.createLinearGradient(a.x, a.y, b.x, b.y);
      const style = addFadeStops(gradient, palette.grid, [false, true, true, false]);
      strokeSegments(context, [[a, b]], 1, style, 0.6 * fraction ** 3);
    }
  }
}

function drawTrails(context, camera, { skeleton, bounds }, track, frame, colour) {
  const segments = track.persons.flatMap((poses) => {
    const path = poses
      .slice(0, Math.floor(frame) - track.first + 1)
      .map((pose) => pose[skeleton.root].with(2, bounds.floor));
    return path.slice(1).map((point, i) => camera.segment(path[i], point));
  });
  strokeSegments(context, segments.filter(Boolean), 1.8, colour, 0.65);
}

export function projectBones(camera, { parents }, pose) {
  return pose
    .map((joint, i) => parents[i] >= 0 && camera.segment(pose[parents[i]], joint))
    .filter(Boolean);
}

// Draws the unselected futures. The best is dashed, and the original of a steered one is thicker.
function drawGhosts(context, camera, { skeleton }, track, frame, colour) {
  const { futures, sample, best, steered } = track;
  const projectFuture = (poses) => projectBones(camera, skeleton, getPoseAt(track, poses, frame));
  const others = futures.filter((_, i) => i !== sample && i !== best);
  for (let i = 0; i < others.length; i += GHOSTS_PER_STROKE) {
    strokeSegments(
      context,
      others.slice(i, i + GHOSTS_PER_STROKE).flatMap(projectFuture),
      1,
      colour,
      0.26,
    );
  }
  if (steered) strokeSegments(context, projectFuture(futures[sample]), 5, colour, 0.35);
  if (best === null || best === sample) return;
  context.setLineDash([4, 6]);
  strokeSegments(context, projectFuture(futures[best]), 2.5, colour, 0.9);
  context.setLineDash([]);
}

function drawShadow(context, camera, { skeleton, bounds }, pose, opacity) {
  const angle = bounds.yaw + SHADOW.azimuth;
  const shadowPose = pose.map(([x, y, z]) => {
    const length = SHADOW.length * Math.max(0, z - bounds.floor);
    return [x + length * Math.cos(angle), y + length * Math.sin(angle), bounds.floor];
  });
  const segments = projectBones(camera, skeleton, shadowPose);
  // Translucent strokes of several widths blur an edge much faster than a canvas filter.
  for (const metres of [0.02, 0.05, 0.08, 0.12]) {
    strokeSegments(
      context,
      segments,
      metres * camera.point(bounds.centre).perMetre,
      "#000",
      opacity,
    );
  }
}

// Returns a very short segment (a canvas skips empty lines), or undefined without a head joint.
export function projectHead(camera, skeleton, pose) {
  const head = pose[skeleton.head];
  return (
    head &&
    camera.segment(
      head,
      head.map((v) => v + 0.001),
    )
  );
}

// Returns the bones and head of a pose as capsules (lines with round caps).
function buildCapsules(camera, skeleton, pose, appearance) {
  const createCapsule = (segment, metres) => {
    const perMetre = Math.min(segment[0].perMetre, segment[1].perMetre);
    const inverseDepth = segment[0].perMetre + segment[1].perMetre;
    return {
      ...appearance,
      segment,
      inverseDepth,
      width: Math.max(1, appearance.widthScale * metres * perMetre),
    };
  };
  const head = projectHead(camera, skeleton, pose);
  return projectBones(camera, skeleton, pose)
    .map((segment) => createCapsule(segment, appearance.thin ? BONE_M / 2 : BONE_M))
    .concat(head ? createCapsule(head, appearance.thin ? HEAD_M * 0.7 : HEAD_M) : []);
}

function drawCapsule(context, { segment, width, colour, opacity, thin }) {
  strokeSegments(context, [segment], width, colour, opacity);
  if (thin || width < 2.5) return;
  // The highlight adds depth, and shows which of two crossing capsules is in front.
  const highlight = segment.map(({ x, y }) => ({ x: x - width / 7, y: y - width / 7 }));
  strokeSegments(context, [highlight], width / 3, "#fff", 0.28 * opacity);
}

// `ghostTrack` is the track, if any, whose unselected futures are also drawn.
export function drawPane(context, box, { clip, orbit, frame, palette }, tracks, ghostTrack) {
  const camera = createCamera(clip.bounds, orbit, box);
  context.save();
  context.beginPath();
  context.rect(box.x, box.y, box.width, box.height);
  context.clip();
  context.lineCap = "round";
  drawFloor(context, camera, clip.bounds, orbit, palette);
  // On a stochastic benchmark the root is fixed, so there is no trail.
  const drawTrail = (track, endFrame) =>
    clip.stochastic || drawTrails(context, camera, clip, track, endFrame, palette[track.key]);
  if (frame > 0) drawTrail(clip.observed, 0);
  if (frame > 0 && ghostTrack)
    drawGhosts(context, camera, clip, ghostTrack, frame, palette[ghostTrack.key]);

  const visibleTracks = frame > 0 ? tracks : [clip.observed];
  const capsules = visibleTracks.flatMap((track) => {
    const appearance = {
      colour: palette[track.key],
      opacity: frame > track.last ? LOW_OPACITY : 1,
      widthScale: clip.stochastic ? SINGLE_PERSON_WIDTH_SCALE : 1,
      thin: track === clip.truth && tracks.length > 1,
    };
    drawTrail(track, frame);
    return getPosesAt(track, frame).flatMap((pose) => {
      // An implausible pose is drawn thin and translucent, so that it does not hide the others.
      if (isStretched(clip.skeleton, pose)) {
        const opacity = hasDiverged(clip.skeleton, pose)
          ? LOW_OPACITY
          : Math.min(MEDIUM_OPACITY, appearance.opacity);
        return buildCapsules(camera, clip.skeleton, pose, { ...appearance, opacity, thin: true });
      }
      drawShadow(
        context,
        camera,
        clip,
        pose,
        (0.032 * appearance.opacity) / Math.sqrt(visibleTracks.length),
      );
      return buildCapsules(camera, clip.skeleton, pose, appearance);
    });
  });
  // Translucent capsules are drawn first, so that they do not tint the opaque ones.
  capsules.sort((a, b) => a.opacity - b.opacity || a.inverseDepth - b.inverseDepth);
  capsules.forEach((capsule) => drawCapsule(context, capsule));
  context.restore();
}
