// One window's motion as tracks. Frame 0 is the last observed frame; earlier frames are negative.

// Bone lengths in metres above which a pose counts as stretched, and as diverged.
const [STRETCHED_M, DIVERGED_M] = [1.5, 8];

export const lerp = (from, to, fraction) =>
  from.map((value, i) => value + (to[i] - value) * fraction);

export function createClip(listing, { observed, future, predictions }) {
  // Each continuation starts with the last observed pose, so that the motion is continuous.
  const createContinuation = (motion) => ({
    first: 0,
    last: motion[0].length,
    persons: motion.map((poses, person) => [observed[person].at(-1), ...poses]),
  });
  const first = 1 - observed[0].length;
  const truth = future && { ...createContinuation(future), key: "truth", label: "True motion" };
  const horizon = listing.horizon_ms ? ` at ${listing.horizon_ms} ms:` : "";
  const methods = predictions.map(({ motion, error, best_sample: best }, i) => {
    const { id, label, directions } = listing.entries[i];
    const errorText = error?.toFixed(listing.decimals);
    const score = errorText ? `${listing.ranking}${horizon} ${errorText} ${listing.unit}` : "";
    const attributes = { key: `series-${i}`, label, score };
    if (!listing.samples) return { ...createContinuation(motion), ...attributes };
    const futures = motion.map((poses) => [observed[0].at(-1), ...poses]);
    const track = { ...attributes, first: 0, last: motion[0].length, id, directions, futures };
    // A single future is not marked as the best.
    return withFuture({ ...track, best: futures.length > 1 ? best : null }, best ?? 0);
  });
  return {
    skeleton: { parents: listing.parents, root: listing.root, head: listing.head },
    stochastic: listing.samples > 0,
    frameMs: listing.frame_ms,
    first,
    last: Math.max(truth?.last ?? 0, ...methods.map(({ last }) => last)),
    observed: { first, last: 0, persons: observed, key: "observed", label: "Observed" },
    truth,
    methods,
  };
}

// Returns a stochastic `track` that plays future `sample`, or the steered `motion` if given.
export function withFuture(track, sample, motion) {
  const future = track.futures[sample];
  const poses = motion ? [future[0], ...motion] : future;
  return { ...track, sample, steered: Boolean(motion), persons: [poses] };
}

// Interpolates the pose at a fractional `frame`. After the track's end, returns its last pose.
export function getPoseAt(track, poses, frame) {
  const position = Math.min(frame, track.last) - track.first;
  const [before, after] = [poses[Math.floor(position)], poses[Math.ceil(position)]];
  return before.map((joint, i) => lerp(joint, after[i], position % 1));
}

export const getPosesAt = (track, frame) =>
  track.persons.map((poses) => getPoseAt(track, poses, frame));

export const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1], a[2] - b[2]);

const hasBoneOver = (metres) => (skeleton, pose) =>
  pose.some((joint, i) => distance(joint, pose[skeleton.parents[i]] ?? joint) > metres);
export const isStretched = hasBoneOver(STRETCHED_M);
export const hasDiverged = hasBoneOver(DIVERGED_M);

export function formatFutureName({ best, sample, steered }, index) {
  const suffix = steered && index === sample ? " (steered)" : index === best ? " (best)" : "";
  return `${index + 1}${suffix}`;
}

export function formatTime(clip, frame) {
  const ms = Math.round(Math.round(frame) * clip.frameMs);
  return `${ms < 0 ? "−" : ms > 0 ? "+" : ""}${Math.abs(ms)} ms`;
}

export const formatEndTime = (clip, track) => `ends at ${formatTime(clip, track.last)}`;

export function formatTrackNote(clip, track) {
  return [track.score, track.first === 0 && track.last < clip.last && formatEndTime(clip, track)]
    .filter(Boolean)
    .join(" · ");
}
