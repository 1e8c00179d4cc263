// The form that adds a benchmark. Chosen files are sent as a resumable upload.

import "./preset-fields.js";
import { readChosenDirectory } from "../code-package.js";
import {
  createFileRow,
  formatMegabytes,
  listenForDrops,
  showProgress,
  sumSizes,
} from "../file-selection.js";
import { ResumableUpload } from "../resumable-upload.js";
import { createTar } from "../tar.js";

// Beyond this many, the files are packed into one archive.
const MAX_LOOSE_FILES = 50;

const form = document.getElementById("import");
const getElement = (id) => document.getElementById(id);
const [fileInput, directoryInput] = ["dataset-files", "dataset-directory"].map(getElement);
const [fileList, errorMessage] = ["selected-files", "upload-error"].map(getElement);
const hostDirectorySelect = form.elements.namedItem("directory");
// Each item is a `File`, or a directory as `{ name, members }`.
let items = [];

const isHidden = ({ path }) => path.split("/").some((part) => part.startsWith("."));

function packMembers(name, members) {
  const sorted = members.toSorted((first, second) => (first.path < second.path ? -1 : 1));
  return createTar(`${name}.tar`, sorted);
}

function packItem(item) {
  if (!item.members) return item;
  const members = item.members.filter((member) => !isHidden(member));
  const prefixed = members.map(({ path, file }) => ({ path: `${item.name}/${path}`, file }));
  return packMembers(item.name, prefixed);
}

function listUploadFiles() {
  const looseFiles = items.filter(({ members }) => !members);
  if (looseFiles.length <= MAX_LOOSE_FILES) return items.map(packItem);
  const members = looseFiles.map((file) => ({ path: file.name, file }));
  return [packMembers("files", members), ...items.filter(({ members }) => members).map(packItem)];
}

function createRow(item) {
  const files = item.members?.map(({ file }) => file) ?? [item];
  const count = item.members ? `${files.length} files, ` : "";
  const text = `${item.name} (${count}${formatMegabytes(sumSizes(files))})`;
  return createFileRow(text, () => setItems(items.filter((other) => other !== item)));
}

function setItems(newItems) {
  items = newItems;
  fileList.replaceChildren(...items.map(createRow));
  fileList.hidden = !items.length;
  errorMessage.hidden = true;
  if (items.length && hostDirectorySelect) hostDirectorySelect.value = "";
  // Otherwise, choosing the same path again would fire no event.
  fileInput.value = directoryInput.value = "";
}

function addItems(added) {
  const names = new Set(added.map(({ name }) => name));
  setItems([...items.filter(({ name }) => !names.has(name)), ...added]);
}

function setBusy(isBusy) {
  form.querySelector("button.primary").disabled = fileList.inert = isBusy;
  getElement("progress").hidden = !isBusy;
  getElement("progress-text").textContent = "";
}

function showError({ message }) {
  setBusy(false);
  // The server starts the error of a field with its name.
  const [, name, text] = message.match(/^(\w+): (.*)$/s) ?? [];
  const field = form.elements.namedItem(name);
  field?.focus();
  errorMessage.textContent = field ? text : message;
  errorMessage.hidden = false;
  if (field) field.closest(".field-row, label").closest("form > *").after(errorMessage);
  else form.querySelector(".actions").before(errorMessage);
}

async function uploadFiles() {
  const files = listUploadFiles();
  const size = sumSizes(files);
  const options = Object.fromEntries([...new FormData(form)].filter(([, value]) => value));
  options.preview = options.dataset === "custom";
  const upload = new ResumableUpload(files, (sentBytes, phase) =>
    showProgress(sentBytes, size, phase),
  );
  errorMessage.hidden = true;
  setBusy(true);
  const completion = { path: "import", json: options };
  const { id } = await upload.submit("/api/v1/imports/uploads", options, completion);
  location.assign(`/admin/imports/${id}`);
}

fileInput.addEventListener("change", () => addItems([...fileInput.files]));
getElement("choose-directory").addEventListener("click", () => directoryInput.click());
directoryInput.addEventListener("change", () => {
  if (directoryInput.files.length) addItems([readChosenDirectory(directoryInput.files)]);
});
hostDirectorySelect?.addEventListener("change", () => hostDirectorySelect.value && setItems([]));
listenForDrops((pendingItems) => pendingItems.then(addItems, showError));
form.addEventListener("submit", (event) => {
  if (!items.length) return;
  event.preventDefault();
  uploadFiles().catch(showError);
});
window.addEventListener("pageshow", () => setBusy(false));
