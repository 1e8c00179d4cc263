// A perspective camera that orbits the clip's bounds. Orbits are immutable, so they can be shared.

import { lerp } from "./clip.js";

export const DEFAULT_ORBIT = { yaw: 0, pitch: 0.33, zoom: 1 };
const NEAR_M = 0.5;
const FILL_FRACTION = 0.95;

const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

export function moveOrbit(orbit, { yaw = 0, pitch = 0, zoom = 1 }) {
  return {
    yaw: orbit.yaw + yaw,
    pitch: clamp(orbit.pitch + pitch, 0.03, Math.PI / 2),
    zoom: clamp(orbit.zoom * zoom, 0.3, 6),
  };
}

// Returns the transform from world coordinates to camera coordinates (right, down, depth).
function createViewTransform({ centre, radius, yaw }, orbit) {
  const [cosYaw, sinYaw] = [Math.cos(yaw + orbit.yaw), Math.sin(yaw + orbit.yaw)];
  const [cosPitch, sinPitch] = [Math.cos(orbit.pitch), Math.sin(orbit.pitch)];
  const distance = 3 * radius + 3;
  return (point) => {
    const [x, y, z] = [point[0] - centre[0], point[1] - centre[1], point[2] - centre[2]];
    const forward = x * cosYaw + y * sinYaw;
    return [
      y * cosYaw - x * sinYaw,
      forward * sinPitch - z * cosPitch,
      distance - forward * cosPitch - z * sinPitch,
    ];
  };
}

// Returns the largest focal length at which `bounds` fits in `box`, and the projected centre.
export function fitToBox(bounds, orbit, box) {
  const cameraPoints = bounds.outline.map(createViewTransform(bounds, orbit));
  const [horizontal, vertical] = [0, 1].map((axis) => {
    const values = cameraPoints.map((point) => point[axis] / point[2]);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    return { size: high - low, midpoint: (low + high) / 2 };
  });
  const focal = FILL_FRACTION * Math.min(box.width / horizontal.size, box.height / vertical.size);
  return { focal, midpoint: [horizontal.midpoint, vertical.midpoint] };
}

export function createCamera(bounds, orbit, box) {
  const toCamera = createViewTransform(bounds, orbit);
  const projection = fitToBox(bounds, orbit, box);
  // Zoom out to keep every person in view, but never in: the scale would oscillate while orbiting.
  const focal = orbit.zoom * Math.min(projection.focal, fitToBox(bounds, DEFAULT_ORBIT, box).focal);
  const toScreen = ([right, vertical, depth]) => ({
    x: box.x + box.width / 2 + focal * (right / depth - projection.midpoint[0]),
    y: box.y + box.height / 2 + focal * (vertical / depth - projection.midpoint[1]),
    perMetre: focal / depth,
  });
  const clipToNearPlane = (end, other) =>
    end[2] < NEAR_M ? lerp(end, other, (NEAR_M - end[2]) / (other[2] - end[2])) : end;
  return {
    // The point must be within the bounds, which are always in front of the camera.
    point: (point) => toScreen(toCamera(point)),
    // Returns the projected part of a segment that is in front of the near plane, or null.
    segment(from, to) {
      const [a, b] = [toCamera(from), toCamera(to)];
      return a[2] < NEAR_M && b[2] < NEAR_M
        ? null
        : [toScreen(clipToNearPlane(a, b)), toScreen(clipToNearPlane(b, a))];
    },
  };
}
