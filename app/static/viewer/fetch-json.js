// Fetches JSON, and throws errors whose messages can be shown to the user.

export async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server could not be reached. Check the connection.");
  });
  if (response.ok) return response.json();
  const detail = (await response.json().catch(() => null))?.detail;
  throw new Error(
    typeof detail === "string" ? detail : `The server returned HTTP status ${response.status}.`,
  );
}
