// Packs a chosen or dropped directory of code, and recognises an archive of one.
// A directory is `{ name, members }`, and each member is `{ path, file }`.

import { createTar } from "./tar.js";

const ENTRY_FILE = "motionboard_entry.py";
const ZIP_INDEX_BYTES = 2 ** 21;

// The server ignores these too. Hidden files can hold credentials, so they are never sent.
const isIgnored = (name) => name.startsWith(".") || name === "__pycache__";

export function readChosenDirectory(files) {
  const [name] = files[0].webkitRelativePath.split("/");
  const getPath = (file) => file.webkitRelativePath.slice(name.length + 1);
  return { name, members: [...files].map((file) => ({ path: getPath(file), file })) };
}

export async function readDroppedDirectory(entry, prefix = "") {
  const reader = entry.createReader();
  const members = [];
  for (;;) {
    // Each call returns only some of the entries.
    const children = await new Promise((...callbacks) => reader.readEntries(...callbacks));
    if (!children.length) return { name: entry.name, members };
    for (const child of children.filter(({ name }) => !isIgnored(name))) {
      const path = prefix + child.name;
      if (child.isDirectory) {
        members.push(...(await readDroppedDirectory(child, `${path}/`)).members);
      } else {
        members.push({ path, file: await new Promise((...callbacks) => child.file(...callbacks)) });
      }
    }
  }
}

// Returns a tar `File` with the property `directory`. With `sourceOnly`, it has no checkpoints.
export function packDirectory(directory, sourceOnly) {
  const paths = directory.members.map(({ path }) => path);
  if (!paths.includes(ENTRY_FILE)) {
    throw new Error(`The directory ${directory.name} has no ${ENTRY_FILE} at its top.`);
  }
  const excludedPrefixes = paths
    .filter((path) => path.endsWith("/pyvenv.cfg"))
    .map((path) => path.slice(0, -"pyvenv.cfg".length))
    .concat(sourceOnly ? ["checkpoints/"] : []);
  const members = directory.members
    .filter(({ path }) => !path.split("/").some(isIgnored))
    .filter(({ path }) => !excludedPrefixes.some((prefix) => path.startsWith(prefix)))
    .sort((first, second) => (first.path < second.path ? -1 : 1));
  return Object.assign(createTar(`${directory.name}.tar`, members), { directory });
}

// A zip lists its members at its end. Only the server recognises other archives.
export async function isCode(file) {
  if (file.directory || file.name === ENTRY_FILE) return true;
  if (!/\.zip$/i.test(file.name)) return false;
  return (await file.slice(-ZIP_INDEX_BYTES).text()).includes(ENTRY_FILE);
}
