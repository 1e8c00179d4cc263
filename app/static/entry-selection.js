// Keeps the entries that are selected for comparison across a leaderboard's pages and views.
// They are stored in the tab and not in the URL, so that the server's cached pages still apply.

const form = document.getElementById("compare");
const checkboxes = [...document.querySelectorAll("input[form=compare]")];
const storageKey = `selection:${location.pathname}`;
const loadIds = () => new Set(JSON.parse(sessionStorage.getItem(storageKey)));

function showSelection(ids) {
  sessionStorage.setItem(storageKey, JSON.stringify([...ids]));
  const maxEntries = Number(form.dataset.maxEntries);
  for (const checkbox of checkboxes) {
    checkbox.checked = ids.has(checkbox.value);
    checkbox.disabled = !checkbox.checked && ids.size >= maxEntries;
  }
  // Hidden fields submit the selected entries that this page does not list.
  for (const input of form.querySelectorAll("[name=id]")) input.remove();
  for (const value of ids.difference(new Set(checkboxes.map(({ value }) => value)))) {
    const properties = { type: "hidden", name: "id", value };
    form.append(Object.assign(document.createElement("input"), properties));
  }
  const limit = ids.size >= maxEntries ? ", the maximum" : "";
  form.querySelector("output").textContent = ids.size ? `(${ids.size}${limit})` : "";
  form.querySelector("[type=reset]").hidden = !ids.size;
}

for (const checkbox of checkboxes) {
  checkbox.onchange = () => {
    const ids = loadIds();
    if (checkbox.checked) ids.add(checkbox.value);
    else ids.delete(checkbox.value);
    showSelection(ids);
  };
}
form.onreset = (event) => {
  event.preventDefault();
  showSelection(new Set());
};
// This event also follows the Back button, which can restore an outdated selection.
window.addEventListener("pageshow", () => showSelection(loadIds()));
