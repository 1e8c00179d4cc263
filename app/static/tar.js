// Builds an uncompressed PAX tar from files, which are not read until the archive is sent.

const BLOCK_BYTES = 512;
const encoder = new TextEncoder();

const createPadding = (size) => new Uint8Array(-size & (BLOCK_BYTES - 1));

function createHeader(typeFlag, size) {
  const header = new Uint8Array(BLOCK_BYTES);
  const writeField = (offset, text) => header.set(encoder.encode(text), offset);
  writeField(0, "member");
  writeField(100, "0000644");
  writeField(124, size.toString(8).padStart(11, "0"));
  writeField(156, typeFlag);
  writeField(257, "ustar\u000000");
  // The checksum is the sum of the header's bytes, with spaces in its own field.
  writeField(148, " ".repeat(8));
  const checksum = header.reduce((sum, byte) => sum + byte, 0);
  writeField(148, `${checksum.toString(8).padStart(6, "0")}\0`);
  return header;
}

// A PAX record starts with its length in bytes, which includes the digits of that length.
function createPathRecord(path) {
  const text = ` path=${path}\n`;
  const size = encoder.encode(text).length;
  return encoder.encode(`${size + String(size + String(size).length).length}${text}`);
}

// `members` is an array of `{ path, file }`.
export function createTar(name, members) {
  const parts = members.flatMap(({ path, file }) => {
    const record = createPathRecord(path);
    return [
      ...[createHeader("x", record.length), record, createPadding(record.length)],
      ...[createHeader("0", file.size), file, createPadding(file.size)],
    ];
  });
  return new File([...parts, new Uint8Array(2 * BLOCK_BYTES)], name);
}
