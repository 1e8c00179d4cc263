// Downloads `blob` as a file named `stem`, with the extension of its media type.

export function saveBlob(blob, stem) {
  const href = URL.createObjectURL(blob);
  const download = `${stem}.${blob.type.match(/\/(\w+)/)[1]}`;
  Object.assign(document.createElement("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
