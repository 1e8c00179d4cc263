// The parts that the submission form and the import form share: file rows, drops and progress.

import { readDroppedDirectory } from "./code-package.js";

export const formatMegabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;
export const sumSizes = (files) => files.reduce((sum, { size }) => sum + size, 0);

export function createFileRow(text, onRemove) {
  const row = document.createElement("li");
  const removeButton = Object.assign(document.createElement("button"), {
    type: "button",
    className: "link-button",
    textContent: "Remove",
    onclick: onRemove,
  });
  row.append(text, removeButton);
  return row;
}

export function showProgress(sentBytes, totalBytes, phase) {
  const text = `${formatMegabytes(sentBytes)} of ${formatMegabytes(totalBytes)}`;
  document.getElementById("progress").value = sentBytes / (totalBytes || 1);
  document.getElementById("progress-text").textContent = phase ? `${text} · ${phase}` : text;
}

function readDroppedItem(item) {
  const entry = item.webkitGetAsEntry();
  return entry?.isDirectory ? readDroppedDirectory(entry) : item.getAsFile();
}

// Calls `onDrop` with a promise of the dropped files and directories.
// The whole page accepts drops. A drop outside the zone would open the file and lose the form.
export function listenForDrops(onDrop) {
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.getElementById("drop-zone").classList.toggle("drag-over", name === "dragover");
      if (name !== "drop") return;
      const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file");
      onDrop(Promise.all(items.map(readDroppedItem)));
    });
  }
}
