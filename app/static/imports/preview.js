// Plays one recording of a draft import.

import { computeBounds } from "../viewer/bounds.js";
import { createClip } from "../viewer/clip.js";
import { root, showError } from "../viewer/dom.js";
import { fetchJson } from "../viewer/fetch-json.js";
import { getScreenPalette } from "../viewer/palette.js";
import { createPlayer } from "../viewer/player.js";

// The floor's grid has a line for each metre, so a larger scene takes too long to draw.
const MAX_RADIUS_M = 200;

const playClip = createPlayer("overlay", () => {
  const palette = getScreenPalette();
  return { ...palette, observed: palette["series-0"], truth: palette["series-0"] };
});

function play(preview) {
  const observed = preview.motion.map((poses) => poses.slice(0, 1));
  const future = preview.motion.map((poses) => poses.slice(1));
  const clip = createClip(preview, { observed, future, predictions: [] });
  clip.bounds = computeBounds(clip);
  if (clip.bounds.radius > MAX_RADIUS_M) {
    const width = Math.round(2 * clip.bounds.radius);
    throw new Error(`The motion is ${width} m wide, which is too large to play. Check the units.`);
  }
  playClip(clip);
  root.dataset.recording = preview.recording;
}

fetchJson(root.dataset.url)
  .then(play)
  .catch((error) => showError(error.message));
