// Polls the page of a training run, and replaces the elements marked with `data-live`.

async function refreshPage() {
  const response = await fetch(location.href);
  if (response.status >= 500) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.querySelector("[data-pending]")) return false;
  for (const element of page.querySelectorAll("[data-live]")) {
    document.getElementById(element.id).replaceWith(element);
  }
  return true;
}

function showConnectionError() {
  document.getElementById("status-text").textContent = "The server is not responding. Retrying.";
  return true;
}

do await new Promise((resolve) => setTimeout(resolve, 1500));
while (document.hidden || (await refreshPage().catch(showConnectionError)));
location.reload();
