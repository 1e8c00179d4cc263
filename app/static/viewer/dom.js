// DOM helpers of the viewer.

export const root = document.getElementById("viewer");
export const getElement = (name) => document.getElementById(`viewer-${name}`);
export const createElement = (tag, properties) =>
  Object.assign(document.createElement(tag), properties);

export function showError(message) {
  getElement("error").textContent = message;
  getElement("error").hidden = !message;
}
