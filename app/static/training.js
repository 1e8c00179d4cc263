// The training form: lists the models of the selected benchmark's protocol, and shows the selected
// model's default hyperparameters, or the reason why it is incompatible with the benchmark.

const form = document.getElementById("training");
const { benchmark, model } = form.elements;

const getBenchmarkData = (name) => JSON.parse(benchmark.selectedOptions[0]?.dataset[name] ?? "{}");

function filterModels() {
  const isAvailable = (option) => option.value in getBenchmarkData("incompatibilities");
  for (const option of model.options) option.hidden = option.disabled = !isAvailable(option);
  if (!model.selectedOptions[0].disabled) return;
  const available = [...model.options].filter(isAvailable);
  const first = available.find((option) => option.defaultSelected) ?? available[0];
  if (first) first.selected = true;
}

function showHyperparameters() {
  filterModels();
  const [selected] = model.selectedOptions;
  const defaults = getBenchmarkData("hyperparameters")[selected.value] ?? {};
  const reason = getBenchmarkData("incompatibilities")[selected.value];
  form.querySelector("button").disabled = Boolean(reason);
  document.getElementById("summary").textContent = reason ?? selected.dataset.summary;
  for (const label of form.querySelectorAll("[data-setting]")) {
    const input = label.querySelector("input");
    label.hidden = input.disabled = !(input.name in defaults);
    input.placeholder = defaults[input.name] ?? "";
  }
}

for (const select of [benchmark, model]) select.addEventListener("change", showHyperparameters);
// Hyperparameter values do not transfer between models, so clear them.
model.addEventListener("change", () => {
  for (const input of form.querySelectorAll("[data-setting] input")) input.value = "";
});
window.addEventListener("pageshow", showHyperparameters);
showHyperparameters();
