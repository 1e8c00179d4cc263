// The sliders that steer a future, and their requests to the server.

import { createElement, getElement, root } from "./dom.js";
import { fetchJson } from "./fetch-json.js";

// The server allows 120 requests a minute.
const MIN_REQUEST_INTERVAL_MS = 600;
// The loading message is shown when a response takes longer than this.
const LOADING_DELAY_MS = 1000;
const TIMEOUT_MS = 120_000;
const HINT = "Each slider moves the future along one direction, in standard deviations.";
const LOADING = "Steering… The first response can take several seconds while the model loads.";
const STEERED = "Steered. The pale skeleton is the original future.";

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function setStatus(text, failed = false) {
  const status = getElement("steering-status");
  // Setting the same text again would make screen readers repeat it.
  if (status.textContent !== text) status.textContent = text;
  status.classList.toggle("failed", failed);
}

function createSlider(number) {
  const limits = { min: -3, max: 3, step: 0.1, value: 0 };
  const slider = createElement("input", {
    type: "range",
    ariaLabel: `Direction ${number}`,
    ...limits,
  });
  const valueLabel = createElement("span", { className: "muted", ariaHidden: true });
  slider.oninput = () => {
    const offset = slider.valueAsNumber;
    valueLabel.textContent = offset
      ? `${offset < 0 ? "−" : "+"}${Math.abs(offset).toFixed(1)}`
      : "";
  };
  const row = createElement("div");
  row.append(createElement("b", { textContent: number, ariaHidden: true }), slider, valueLabel);
  return row;
}

// `onMotion` receives the steered motion, or undefined when all sliders are at zero.
export function createSteering(onMotion) {
  const sliders = getElement("sliders").getElementsByTagName("input");
  // The future being steered. Responses for a previous target are ignored.
  let target = null;
  let pendingOffsets = null;
  let sending = false;

  function resetTarget(newTarget) {
    [target, pendingOffsets] = [newTarget, null];
    delete root.dataset.steered;
    setStatus(HINT);
  }

  function zeroSliders() {
    for (const slider of sliders) {
      slider.value = 0;
      slider.oninput();
    }
  }

  async function requestMotion(requestTarget, offsets) {
    const { id, ...selection } = requestTarget;
    const showLoading = () => requestTarget === target && setStatus(LOADING);
    if (!root.dataset.steered) showLoading();
    const loadingTimer = setTimeout(showLoading, LOADING_DELAY_MS);
    try {
      const { motion } = await fetchJson(`/api/v1/submissions/${id}/steer`, {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify({ ...selection, offsets }),
        signal: AbortSignal.timeout(TIMEOUT_MS),
      });
      if (requestTarget !== target) return;
      onMotion(motion);
      root.dataset.steered = offsets.join(",");
      setStatus(STEERED);
    } catch (error) {
      if (requestTarget === target) setStatus(error.message, true);
    } finally {
      clearTimeout(loadingTimer);
    }
  }

  async function steer() {
    pendingOffsets = Array.from(sliders, (slider) => slider.valueAsNumber);
    if (pendingOffsets.every((offset) => offset === 0)) {
      resetTarget({ ...target });
      return onMotion();
    }
    if (sending) return;
    sending = true;
    while (pendingOffsets) {
      const offsets = pendingOffsets;
      pendingOffsets = null;
      await Promise.all([requestMotion(target, offsets), sleep(MIN_REQUEST_INTERVAL_MS)]);
    }
    sending = false;
  }

  function setTarget(method, windowKey) {
    const loginNotice = getElement("steering-login");
    if (loginNotice) loginNotice.hidden = !method?.directions;
    const count = loginNotice ? 0 : (method?.directions ?? 0);
    getElement("steering").hidden = count === 0;
    if (count !== sliders.length) {
      const rows = Array.from({ length: count }, (_, i) => createSlider(i + 1));
      getElement("sliders").replaceChildren(...rows);
    }
    zeroSliders();
    resetTarget(method && { id: method.id, ...windowKey, sample: method.sample });
  }

  getElement("sliders").oninput = steer;
  getElement("reset-sliders").onclick = () => {
    zeroSliders();
    steer();
  };
  return { setTarget };
}
