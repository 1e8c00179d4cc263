// Enhancements of all forms. The server handles repeated and rejected posts without them.

// A rejected form is shown at the URL that it was posted to. Links and reloads need its page's URL.
const { pageUrl } = document.body.dataset;
if (pageUrl) history.replaceState(null, "", pageUrl);

// A form that is sent again after the Back button is a new action, and so needs a new key.
window.addEventListener("pageshow", ({ persisted }) => {
  for (const input of persisted ? document.getElementsByName("form.key") : []) {
    input.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
  }
});

// Adds a picker to a text field for a time. The picker is in UTC, as the site's times are.
function addTimePicker(input) {
  const picker = Object.assign(document.createElement("input"), {
    type: "datetime-local",
    className: "time-picker",
    title: "Pick a time in UTC",
  });
  const copyToPicker = () => {
    const [, date, time] = input.value.match(/^(\S+) (\d\d:\d\d)\S* UTC$/) ?? [];
    picker.value = date ? `${date}T${time}` : "";
  };
  picker.addEventListener("click", () => picker.showPicker());
  picker.addEventListener("change", () => {
    input.value = picker.value && `${picker.value.replace("T", " ")} UTC`;
  });
  input.addEventListener("input", copyToPicker);
  copyToPicker();
  input.after(picker);
}

document.querySelectorAll("input[data-time]").forEach(addTimePicker);
