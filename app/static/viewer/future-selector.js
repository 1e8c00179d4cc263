// The control that selects one of a stochastic method's futures.

import { getElement, root } from "./dom.js";

function describeBestFuture({ futures, best }) {
  if (futures.length === 1) return "This method predicts one future.";
  if (best === null) return "";
  return `Future ${best + 1} is the best: the closest to the true motion.`;
}

export function createFutureSelector(onSelect) {
  const select = getElement("future");
  const buttons = root.querySelectorAll("[data-future-step]");

  function show(method) {
    getElement("future-selector").disabled = !method;
    getElement("best").textContent = method ? describeBestFuture(method) : "";
    const names = (method?.futures ?? []).map(
      (_, i, { length }) => `${i + 1} of ${length}${i === method.best ? " (best)" : ""}`,
    );
    select.replaceChildren(...names.map((name, i) => new Option(name, i)));
    select.value = method?.sample;
    for (const control of [select, ...buttons]) control.disabled = names.length < 2;
  }

  function step(offset) {
    if (select.length > 1)
      onSelect((select.selectedIndex + offset + select.length) % select.length);
  }

  select.onchange = () => onSelect(select.selectedIndex);
  for (const button of buttons) button.onclick = () => step(Number(button.dataset.futureStep));
  return { show, step };
}
