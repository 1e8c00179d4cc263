// Polls a pending submission or its analysis, and reloads the page when it has finished.

const { api } = document.getElementById("waiting").dataset;
const statusText = document.getElementById("status-text");
const chip = document.querySelector("#status .chip");
const progressBar = document.querySelector("#waiting progress");
const initialText = statusText.textContent;

async function refreshStatus() {
  const response = await fetch(`${api}?wait=1`);
  if (response.status >= 500) throw new Error(response.statusText);
  const report = await response.json();
  const { status, queue_position: position, fraction_done: fraction, delay } = report;
  if (status !== "queued" && status !== "running") return false;
  if (position === undefined) {
    statusText.textContent = initialText;
  } else {
    chip.textContent = status === "queued" ? "Queued" : "Running";
    const activity = report.training ? "Being trained" : "Being scored";
    statusText.textContent = status === "queued" ? `Number ${position} in the queue` : activity;
    if (delay) statusText.textContent += `. ${delay}`;
    if (fraction === null) {
      progressBar.removeAttribute("value");
    } else {
      progressBar.value = fraction;
      statusText.textContent += `: ${Math.floor(100 * fraction)}%`;
    }
  }
  return true;
}

async function retryLater() {
  statusText.textContent = "The server is not responding. The submission is saved. Retrying.";
  await new Promise((resolve) => setTimeout(resolve, 2000));
  return true;
}

while (await refreshStatus().catch(retryLater));
location.reload();
