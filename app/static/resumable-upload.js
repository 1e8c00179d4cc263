// The client of a resumable upload. A cursor is a byte offset and the CRC-32 of all earlier bytes.

import { crc32 } from "./crc32.js";
import { sendRequest } from "./request.js";

const HEAD_BYTES = 2 ** 20;
const PART_BYTES = 2 ** 23;
const START = { offset: 0, crc32: 0 };
const RETRYABLE_STATUSES = [0, 502, 503, 504];
const MAX_CONFLICTS = 10;

async function readPart(file, from, end) {
  const offset = Math.min(from.offset + PART_BYTES, end, file.size);
  const blob = file.slice(from.offset, offset);
  try {
    return { blob, cursor: { offset, crc32: crc32(await blob.arrayBuffer(), from.crc32) } };
  } catch {
    throw new Error(`${file.name} has changed or moved since it was selected. Select it again.`);
  }
}

export class ResumableUpload {
  // `onProgress` receives the bytes sent and, when not sending, the name of the current phase.
  constructor(files, onProgress) {
    this.files = files;
    this.onProgress = onProgress;
  }

  // `completion` has the last part of the path, and the body, of the request that ends the upload.
  async submit(url, details, completion = { path: "complete" }) {
    this.completion = completion;
    const heads = await Promise.all(this.files.map((file) => readPart(file, START, HEAD_BYTES)));
    // The key excludes `details`, because the user may type them differently after a reload.
    const json = {
      ...details,
      files: this.files.map(({ name, size }) => ({ name, size })),
      resume_key: heads.map(({ cursor }) => cursor.crc32).join(),
    };
    for (;;) {
      this.cursors = this.files.map(() => START);
      this.url = `/api/v1/uploads/${(await sendRequest("POST", url, { json })).id}`;
      const submission = await this.sendWithRetries();
      // Until the upload is deleted, the same files return the same submission.
      const deletion = sendRequest("DELETE", this.url);
      if (submission) return deletion.catch(() => {}).then(() => submission);
      await deletion;
    }
  }

  // Returns the submission, or null if the server has partial data of different files.
  async sendWithRetries() {
    for (this.conflictCount = 0; ;) {
      try {
        if (!(await this.syncCursors((await sendRequest("GET", this.url)).files))) return null;
        // Send every file's header first, so that a wrong shape is rejected early.
        for (const end of [HEAD_BYTES, Infinity]) {
          for (const index of this.files.keys()) await this.sendFile(index, end);
        }
        this.onProgress(this.sentBytes, "Checking the files");
        const { path, json } = this.completion;
        return await sendRequest("POST", `${this.url}/${path}`, { json });
      } catch (error) {
        const isRetryableConflict = error.status === 409 && ++this.conflictCount < MAX_CONFLICTS;
        if (!isRetryableConflict && !RETRYABLE_STATUSES.includes(error.status)) throw error;
        this.onProgress(this.sentBytes, "Waiting for the server");
        await new Promise((resolve) => setTimeout(resolve, 1000));
      }
    }
  }

  async syncCursors(serverFiles) {
    for (const [index, { received, crc32: serverCrc32 }] of serverFiles.entries()) {
      if (this.cursors[index].offset > received) this.cursors[index] = START;
      while (this.cursors[index].offset < received) {
        this.onProgress(this.sentBytes, "Resuming");
        this.cursors[index] = (
          await readPart(this.files[index], this.cursors[index], received)
        ).cursor;
      }
      if (this.cursors[index].crc32 !== serverCrc32) return false;
    }
    return true;
  }

  async sendFile(index, end) {
    const file = this.files[index];
    let part = await readPart(file, this.cursors[index], end);
    while (part.blob.size) {
      const query = `offset=${this.cursors[index].offset}&crc32=${part.cursor.crc32}`;
      const sending = sendRequest("PUT", `${this.url}/files/${index}?${query}`, {
        body: part.blob,
        onProgress: ({ loaded }) => this.onProgress(this.sentBytes + loaded),
      });
      // Read the next part while the current one is being sent.
      const [, next] = await Promise.all([sending, readPart(file, part.cursor, end)]);
      this.cursors[index] = part.cursor;
      this.conflictCount = 0;
      part = next;
    }
  }

  get sentBytes() {
    return this.cursors.reduce((sum, { offset }) => sum + offset, 0);
  }
}
