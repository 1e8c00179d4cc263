// zlib's CRC-32, four bytes per iteration. Web Crypto is not available over plain HTTP.

const table0 = Int32Array.from({ length: 256 }, (_, crc) => {
  for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? 0xedb88320 ^ (crc >>> 1) : crc >>> 1;
  return crc;
});
const shiftTable = (table) => table.map((crc) => table0[crc & 255] ^ (crc >>> 8));
const table1 = shiftTable(table0);
const table2 = shiftTable(table1);
const table3 = shiftTable(table2);

export function crc32(buffer, initialCrc = 0) {
  const view = new DataView(buffer);
  const size = buffer.byteLength;
  let crc = ~initialCrc;
  let offset = 0;
  for (; offset + 4 <= size; offset += 4) {
    crc ^= view.getInt32(offset, true);
    crc =
      table3[crc & 255] ^
      table2[(crc >>> 8) & 255] ^
      table1[(crc >>> 16) & 255] ^
      table0[crc >>> 24];
  }
  for (; offset < size; offset++) crc = table0[(crc ^ view.getUint8(offset)) & 255] ^ (crc >>> 8);
  return ~crc >>> 0;
}
