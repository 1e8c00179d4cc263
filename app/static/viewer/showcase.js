// Plays an entry's median window on the home page, beside the true motion.

import { computeBounds } from "./bounds.js";
import { createClip } from "./clip.js";
import { root, showError } from "./dom.js";
import { fetchJson } from "./fetch-json.js";
import { getScreenPalette } from "./palette.js";
import { createPlayer } from "./player.js";

const playClip = createPlayer("beside-truth", getScreenPalette);
const fetchWindows = (path) => fetchJson(`${root.dataset.api}${path}?id=${root.dataset.id}`);

try {
  const listing = await fetchWindows("");
  const { scene, index } = listing.overall.median;
  const clip = createClip(listing, await fetchWindows(`/${encodeURIComponent(scene)}/${index}`));
  // Both panes stop when the shorter motion ends.
  const last = Math.min(clip.methods[0].last, clip.truth.last);
  playClip({ ...clip, last, bounds: computeBounds(clip) });
  root.dataset.window = `${scene}/${index}`;
} catch (error) {
  showError(error.message);
}
