// Shows only the fields that apply to the selected format. Disabled fields are not sent.

const select = document.getElementById("import").elements.dataset;

function showFields() {
  const isCustom = select.value === "custom";
  const isShownById = {
    "preset-options": !isCustom,
    "custom-options": isCustom,
    "preview-button": isCustom,
  };
  for (const [id, isShown] of Object.entries(isShownById)) {
    const element = document.getElementById(id);
    if (element) element.hidden = element.disabled = !isShown;
  }
  document.getElementById("preset-source").textContent = select.selectedOptions[0].dataset.source;
}

select.addEventListener("change", showFields);
window.addEventListener("pageshow", showFields);
showFields();
