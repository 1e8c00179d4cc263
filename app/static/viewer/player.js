// Plays one clip with the viewer's drawing, clock and gestures, without its selectors and exports.

import { DEFAULT_ORBIT, moveOrbit } from "./camera.js";
import { getElement } from "./dom.js";
import { addInputListeners } from "./gestures.js";
import { drawView } from "./panes.js";
import { createPlayback } from "./playback.js";

// Returns a function that plays a clip with bounds. `getPalette` gives the canvas colours.
export function createPlayer(layout, getPalette) {
  const canvas = getElement("canvas");
  const context = canvas.getContext("2d");
  const view = { clip: null, frame: 0, orbit: DEFAULT_ORBIT, layout, hidden: new Set() };

  function draw(changes) {
    Object.assign(view, changes, { palette: getPalette() });
    const size = { width: canvas.clientWidth, height: canvas.clientHeight };
    canvas.width = Math.round(size.width * devicePixelRatio);
    canvas.height = Math.round(size.height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    if (view.clip) drawView(context, size, view);
  }

  const playback = createPlayback((frame) => draw({ frame }));
  addInputListeners(canvas, {
    ...playback,
    move: (change) => draw({ orbit: moveOrbit(view.orbit, change) }),
    reset: () => draw({ orbit: DEFAULT_ORBIT }),
    tap() {},
    stepFuture() {},
  });
  new ResizeObserver(() => draw()).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => draw();

  return (clip) => {
    draw({ clip });
    playback.load(clip);
    // With reduced motion the clip stays paused, and its last frame shows the prediction.
    if (clip.methods.length) playback.revealFuture();
  };
}
