// The legend, whose checkboxes show and hide tracks.

import { formatTrackNote } from "./clip.js";
import { createElement, getElement } from "./dom.js";

export function showLegend(clip, hidden, onChange) {
  function createItem(track) {
    const isToggleable = track !== clip.observed;
    const swatch = isToggleable
      ? createElement("input", { type: "checkbox", checked: !hidden.has(track.key) })
      : createElement("span", { className: "legend-swatch" });
    swatch.style.color = swatch.style.accentColor = `var(--${track.key})`;
    swatch.onchange = () => {
      if (swatch.checked) hidden.delete(track.key);
      else hidden.add(track.key);
      onChange();
    };
    const text = createElement("span", { className: "legend-text" });
    text.append(
      createElement("b", { textContent: track.label, title: track.label }),
      createElement("span", { className: "muted", textContent: formatTrackNote(clip, track) }),
    );
    const row = createElement(isToggleable ? "label" : "span");
    row.append(swatch, text);
    return row;
  }

  const tracks = [clip.observed, clip.truth, ...clip.methods].filter(Boolean);
  getElement("legend").replaceChildren(...tracks.map(createItem));
  getElement("no-truth").hidden = clip.truth !== null;
}
