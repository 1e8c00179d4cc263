// Computes the bounds of a clip: its floor height, extent and default viewing direction.

import { distance, hasDiverged } from "./clip.js";

const MARGIN_M = 0.2;
// The maximum horizontal and vertical distance of a framed prediction from the known motion.
const MAX_DRIFT_M = 6;
const MAX_VERTICAL_DRIFT_M = 3;
// A person whose root moves farther than this from the known motion has diverged and is not framed.
const DIVERGED_ROOT_M = 20;
// A joint farther than this from the pose's median point is an outlier and is not framed.
const MAX_JOINT_DISTANCE_M = 1.3;
const HULL_PADDING_M = 0.08;
const FRAMING_STEP = 10;
const BODY_WIDTH_M = 0.5;
// The weight of overlap between persons, relative to scene depth, in choosing the direction.
const OVERLAP_COST_M = 6;
const DIRECTIONS = Array.from({ length: 24 }, (_, i) => (i * Math.PI) / 12);
const ELEVATIONS = [-1.2, -0.8, -0.4, 0, 0.4, 0.8, 1.2];

function minBy(points, getKey) {
  const values = points.map(getKey);
  return points[
    values.reduce((minIndex, value, i) => (value < values[minIndex] ? i : minIndex), 0)
  ];
}

const projectOnto = (angle, [x, y]) => x * Math.cos(angle) + y * Math.sin(angle);
const horizontalDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const getRootPath = ({ skeleton }, poses) => poses.map((pose) => pose[skeleton.root]);
const getKnownPaths = (clip) =>
  clip.observed.persons.map((poses, i) =>
    getRootPath(clip, poses.concat(clip.truth?.persons[i] ?? [])),
  );
const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];

// Measures from the median point, because a skeleton's root may be at the neck or on the floor.
function dropOutlierJoints(pose) {
  const medianPoint = [0, 1, 2].map((axis) => median(pose.map((joint) => joint[axis])));
  return pose.filter((joint) => distance(joint, medianPoint) < MAX_JOINT_DISTANCE_M);
}

// Returns the predicted joints to frame. Drift is included, because it is an error worth seeing.
function getPredictedPoints(clip, floor, top) {
  const { first, methods, skeleton } = clip;
  return getKnownPaths(clip).flatMap((known, person) => {
    const ends = [known[-first], known.at(-1)];
    const isWithin = (metres, point) => ends.some((end) => horizontalDistance(point, end) < metres);
    return methods
      .map(({ persons }) => persons[person])
      .filter((poses) =>
        getRootPath(clip, poses).every((point) => isWithin(DIVERGED_ROOT_M, point)),
      )
      .flat()
      .filter((pose) => !hasDiverged(skeleton, pose))
      .flatMap((pose) => dropOutlierJoints(pose))
      .filter((point) => isWithin(MAX_DRIFT_M, point))
      .filter(([, , z]) => z > floor - MAX_VERTICAL_DRIFT_M && z < top + MAX_VERTICAL_DRIFT_M);
  });
}

// Returns the joints of all futures at every FRAMING_STEP-th frame.
function getFuturePoints({ methods }) {
  return methods
    .flatMap(({ futures }) => futures)
    .flatMap((poses) => poses.filter((_, frame) => frame % FRAMING_STEP === 0))
    .flatMap((pose) => dropOutlierJoints(pose));
}

// Returns the extreme points in each direction, which frame more tightly than a bounding cylinder.
function computeHull(points) {
  return ELEVATIONS.flatMap((elevation) => {
    const [horizontal, up] = [Math.cos(elevation), Math.sin(elevation)];
    return DIRECTIONS.map((angle) => {
      const [x, y] = [horizontal * Math.cos(angle), horizontal * Math.sin(angle)];
      const outermost = minBy(points, (point) => -(point[0] * x + point[1] * y + point[2] * up));
      return [x, y, up].map((fraction, axis) => outermost[axis] + HULL_PADDING_M * fraction);
    });
  });
}

// Returns the mean overlap between persons when viewed from `angle`.
function computeOverlap(paths, angle) {
  const lateral = paths.map((path) => path.map((point) => projectOnto(angle + Math.PI / 2, point)));
  const getOverlaps = (a, b) =>
    a.map((x, frame) => Math.exp(-(((x - b[frame]) / BODY_WIDTH_M) ** 2)));
  const overlaps = lateral.flatMap((a, i) => lateral.slice(0, i).flatMap((b) => getOverlaps(a, b)));
  return overlaps.reduce((sum, fraction) => sum + fraction, 0) / paths.flat().length;
}

function computeOutline(points) {
  return DIRECTIONS.map((angle) => {
    const [x, y] = minBy(points, (point) => -projectOnto(angle, point));
    return [x + MARGIN_M * Math.cos(angle), y + MARGIN_M * Math.sin(angle)];
  });
}

export function computeBounds(clip) {
  const observed = clip.observed.persons.flat(2);
  const known = observed.concat(clip.truth?.persons.flat(2) ?? []);
  const floor = minBy(observed, ([, , z]) => z)[2];
  const top = minBy(known, ([, , z]) => -z)[2] + MARGIN_M;
  const points = known.concat(
    clip.stochastic ? getFuturePoints(clip) : getPredictedPoints(clip, floor, top),
  );
  // With several persons, the floor below them is also kept in view.
  const cylinder = computeOutline(known).flatMap((point) => [floor, top].map((z) => [...point, z]));

  const footprint = computeOutline(points);
  const getMidpoint = (axis) => {
    const values = footprint.map((point) => point[axis]);
    return (Math.min(...values) + Math.max(...values)) / 2;
  };
  const getDepth = (angle) => {
    const values = footprint.map((point) => projectOnto(angle, point));
    return Math.max(...values) - Math.min(...values);
  };
  const paths = getKnownPaths(clip);
  const getCost = (angle) => getDepth(angle) + OVERLAP_COST_M * computeOverlap(paths, angle);
  const centre = [getMidpoint(0), getMidpoint(1), (floor + top) / 2];
  return {
    floor,
    centre,
    radius: Math.max(...footprint.map((point) => horizontalDistance(point, centre))),
    outline: computeHull(points).concat(clip.stochastic ? [] : cylinder),
    yaw: minBy(DIRECTIONS.slice(0, DIRECTIONS.length / 2), getCost),
  };
}
