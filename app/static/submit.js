// The submission form: drag and drop, and uploads that show progress and keep the form on error.

import { isCode, packDirectory, readChosenDirectory } from "./code-package.js";
import {
  createFileRow,
  formatMegabytes,
  listenForDrops,
  showProgress,
  sumSizes,
} from "./file-selection.js";
import { sendRequest } from "./request.js";
import { ResumableUpload } from "./resumable-upload.js";

const MIN_RESUMABLE_BYTES = 32e6;

const form = document.getElementById("upload");
const input = form.elements.files;
const button = form.querySelector("button.primary");
const isSubmissionDenied = button.disabled;
const fileList = document.getElementById("selected-files");
const errorMessage = document.getElementById("upload-error");
const progress = document.getElementById("progress");
const progressText = document.getElementById("progress-text");
const seedsCheckbox = form.elements.seeds;
// These three are null if the account may not submit code.
const directoryInput = document.getElementById("directory");
const reproduceCheckbox = form.elements.namedItem("reproduce");
const seedCountInput = form.elements.namedItem("seed_count");
let addedFiles = [];
let files = [];
// Holds the idempotency key: resending the form after a lost response returns the same submission.
let headers;

const isReproduced = () => Boolean(reproduceCheckbox?.checked);

// A later file replaces an earlier one of the same name, except that seeds often share a name.
function showFiles() {
  const isReplaced = (file, index) =>
    addedFiles.slice(index + 1).some(({ name }) => name === file.name);
  files = addedFiles.filter((file, index) => seedsCheckbox.checked || !isReplaced(file, index));
  input.required = files.length === 0;
  fileList.replaceChildren(...files.map(createRow));
  fileList.hidden = files.length === 0;
}

function createRow(file) {
  return createFileRow(`${file.name} (${formatMegabytes(file.size)})`, () => {
    addedFiles = files.filter((other) => other !== file);
    showFiles();
  });
}

// Appends files, so that scenes can be dropped one by one. Only Remove takes a file away.
function addFiles(list) {
  addedFiles = [...addedFiles, ...list];
  errorMessage.hidden = true;
  showFiles();
}

// `pendingItems` is files and directories, or their promise. A directory is added as one archive.
async function addItems(pendingItems) {
  try {
    const items = await pendingItems;
    addFiles(items.map((item) => (item.members ? packDirectory(item, isReproduced()) : item)));
  } catch (error) {
    showError(error.message);
  }
}

function applyReproduceOption() {
  seedCountInput.disabled = !isReproduced();
  addedFiles = addedFiles.map((file) =>
    file.directory ? packDirectory(file.directory, isReproduced()) : file,
  );
  showFiles();
}

function setBusy(busy) {
  button.disabled = busy || isSubmissionDenied;
  fileList.inert = seedsCheckbox.inert = busy;
  progress.hidden = !busy;
  progress.value = 0;
  progressText.textContent = "";
}

function showError(message) {
  setBusy(false);
  errorMessage.textContent = message;
  errorMessage.hidden = false;
}

async function sendForm(size) {
  const body = new FormData(form);
  body.delete("files");
  if ((await Promise.all(files.map(isCode))).includes(true)) {
    if (form.dataset.codeRefusal) throw new Error(form.dataset.codeRefusal);
    body.set("code", "true");
  }
  if (size < MIN_RESUMABLE_BYTES) {
    files.forEach((file) => body.append("files", file));
    const onProgress = ({ loaded, total }) => showProgress(loaded, total);
    // A single request cannot be resumed, so it has no timeout.
    return sendRequest("POST", `${form.dataset.api}/submissions`, {
      body,
      headers,
      onProgress,
      idleTimeoutMs: 0,
    });
  }
  const resumableUpload = new ResumableUpload(files, (sentBytes, phase) =>
    showProgress(sentBytes, size, phase),
  );
  return resumableUpload.submit(`${form.dataset.api}/uploads`, Object.fromEntries(body));
}

async function submitForm() {
  const size = sumSizes(files);
  const limit = form.dataset.limit * (seedsCheckbox.checked ? form.dataset.maxSeeds : 1);
  if (size > limit) {
    return showError(
      `The total file size is ${formatMegabytes(size)}. The limit is ${formatMegabytes(limit)}.`,
    );
  }
  errorMessage.hidden = true;
  setBusy(true);
  try {
    location.assign(`/submissions/${(await sendForm(size)).id}`);
  } catch (error) {
    showError(error.message);
  }
}

document.getElementById("drop-zone").classList.add("enhanced");
input.addEventListener("change", () => {
  addFiles(input.files);
  // Otherwise, choosing the same path again would fire no change event.
  input.value = "";
});
seedsCheckbox.addEventListener("change", showFiles);
if (directoryInput) {
  const directoryButton = document.getElementById("choose-directory");
  directoryButton.hidden = false;
  directoryButton.addEventListener("click", () => directoryInput.click());
  directoryInput.addEventListener("change", () => {
    if (directoryInput.files.length) addItems([readChosenDirectory(directoryInput.files)]);
    // Otherwise, choosing the same directory again would fire no event.
    directoryInput.value = "";
  });
  reproduceCheckbox.addEventListener("change", applyReproduceOption);
  seedCountInput.disabled = !isReproduced();
}
listenForDrops(addItems);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  submitForm();
});
window.addEventListener("pageshow", () => {
  headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
  setBusy(false);
});
