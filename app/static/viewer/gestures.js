// Handles mouse, touch and keyboard input on the canvas.

const RADIANS_PER_PIXEL = 0.007;
const TAP_PIXELS = 5;
const KEY_ROTATION = 0.09;
const KEY_ZOOM = 1.15;

export function addInputListeners(canvas, { move, reset, togglePlay, step, tap, stepFuture }) {
  const pointers = new Map();
  // The pointerdown event of a single pointer, until it moves far enough to be a drag.
  let tapStart = null;
  const getPinchDistance = () => {
    const [a, b] = pointers.values();
    return Math.max(1, Math.hypot(a.x - b.x, a.y - b.y));
  };

  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
    tapStart = pointers.size === 1 ? event : null;
  };
  canvas.onpointermove = (event) => {
    const previous = pointers.get(event.pointerId);
    if (!previous) return;
    if (tapStart && Math.hypot(event.x - tapStart.x, event.y - tapStart.y) < TAP_PIXELS) return;
    tapStart = null;
    const previousDistance = pointers.size > 1 && getPinchDistance();
    pointers.set(event.pointerId, event);
    if (previousDistance) return move({ zoom: getPinchDistance() / previousDistance });
    move({
      yaw: (previous.x - event.x) * RADIANS_PER_PIXEL,
      pitch: (event.y - previous.y) * RADIANS_PER_PIXEL,
    });
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onclick = (event) => tapStart && tap(event.offsetX, event.offsetY);

  function zoomByWheel(event) {
    // Otherwise the wheel scrolls the page. A touchpad pinch is a wheel event with ctrlKey.
    if (!event.ctrlKey && document.activeElement !== canvas) return;
    event.preventDefault();
    move({ zoom: Math.exp(-Math.max(-20, Math.min(20, event.deltaY)) / 150) });
  }
  canvas.addEventListener("wheel", zoomByWheel, { passive: false });

  const keyHandlers = {
    " ": togglePlay,
    ",": () => step(-1),
    ".": () => step(1),
    "[": () => stepFuture(-1),
    "]": () => stepFuture(1),
    ArrowLeft: () => move({ yaw: KEY_ROTATION }),
    ArrowRight: () => move({ yaw: -KEY_ROTATION }),
    ArrowUp: () => move({ pitch: -KEY_ROTATION }),
    ArrowDown: () => move({ pitch: KEY_ROTATION }),
    "+": () => move({ zoom: KEY_ZOOM }),
    "=": () => move({ zoom: KEY_ZOOM }),
    "-": () => move({ zoom: 1 / KEY_ZOOM }),
    0: reset,
  };
  canvas.onkeydown = (event) => {
    // Many keyboards need AltGr or Option for a bracket.
    const isAltBracket = "[]".includes(event.key) && event.altKey;
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    if (!keyHandlers[event.key] || (hasModifier && !isAltBracket)) return;
    event.preventDefault();
    keyHandlers[event.key]();
  };
}
