// The playback clock and its controls. The clock runs only while the canvas is on screen.

import { formatTime } from "./clip.js";
import { getElement } from "./dom.js";

// The pause on the last frame, which gives time to compare the final poses.
export const HOLD_MS = 600;

// Slider steps must sum exactly, so they are whole milliseconds.
const getSliderStep = (clip) => Math.round(clip.frameMs);

export function createPlayback(onFrame) {
  const slider = getElement("time");
  let clip = null;
  let position = 0;
  let playing = false;
  let onScreen = false;
  let animationRequest;

  function seek(frame) {
    if (!clip) return;
    position = Math.max(clip.first, frame);
    const visibleFrame = Math.min(position, clip.last);
    slider.value = Math.round(visibleFrame) * getSliderStep(clip);
    slider.ariaValueText = getElement("clock").textContent = formatTime(clip, visibleFrame);
    onFrame(visibleFrame);
  }

  function tick(previousTime) {
    cancelAnimationFrame(animationRequest);
    if (!clip || !playing || !onScreen) return;
    animationRequest = requestAnimationFrame((now) => {
      // Cap the step, so that playback does not skip ahead after a stall such as a hidden tab.
      const elapsed = Math.min(now - (previousTime ?? now), 100);
      const next = position + (elapsed * getElement("speed").value) / clip.frameMs;
      seek(next > clip.last + HOLD_MS / clip.frameMs ? clip.first : next);
      tick(now);
    });
  }

  // Pausing rounds to a whole frame, so that it shows real data and not an interpolation.
  const getNearestFrame = () => Math.min(Math.round(position), clip?.last ?? 0);

  function setPlaying(value) {
    playing = value;
    getElement("play").ariaLabel = getElement("play").title = playing ? "Pause" : "Play";
    seek(getNearestFrame());
    tick();
  }

  function pauseAt(frame) {
    position = frame;
    setPlaying(false);
  }

  function load(newClip) {
    clip = newClip;
    tick();
    if (!clip) return;
    const [{ first, last }, step] = [clip, getSliderStep(clip)];
    Object.assign(slider, { min: first * step, max: last * step, step });
    getElement("timeline").style.setProperty("--observed-fraction", -first / (last - first));
    seek(playing ? first : getNearestFrame());
  }

  // Seeks to the end if paused in the observed motion, where all futures are identical.
  function revealFuture() {
    if (!playing && position <= 0) pauseAt(clip.last);
  }

  const togglePlay = () => setPlaying(!playing);
  getElement("play").onclick = togglePlay;
  slider.oninput = () => pauseAt(slider.value / getSliderStep(clip));
  new IntersectionObserver((entries) => {
    onScreen = entries.at(-1).isIntersecting;
    tick();
  }).observe(getElement("canvas"));
  setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);

  return { load, togglePlay, revealFuture, step: (frames) => pauseAt(getNearestFrame() + frames) };
}
