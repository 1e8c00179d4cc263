// Replaces the viewer's fetch-json.js in a report, whose page holds each response as gzipped JSON.

export async function fetchJson(url) {
  const [path] = url.split("?");
  const element = document.querySelector(`script[data-path="${CSS.escape(path)}"]`);
  const response = await fetch(`data:application/gzip;base64,${element.textContent}`);
  return new Response(response.body.pipeThrough(new DecompressionStream("gzip"))).json();
}
