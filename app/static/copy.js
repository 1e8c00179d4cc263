// Enables the copy button of each snippet. The clipboard API needs HTTPS or localhost.

for (const button of navigator.clipboard ? document.querySelectorAll(".snippet button") : []) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.parentElement.querySelector("pre").textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}
