// The buttons that export an image or a video.

import { createEndPoseImage } from "./end-pose-image.js";
import { getElement, showError } from "./dom.js";
import { saveBlob } from "../save-blob.js";
import { createTimelineImage } from "./timeline-image.js";
import { recordVideo } from "./video.js";

export function initExportButtons(view) {
  async function saveFile(createBlob) {
    // Copy the view, so that the viewer stays usable while a video is being recorded.
    const snapshot = { ...view, hidden: new Set(view.hidden) };
    showError("");
    try {
      const blob = await createBlob(snapshot);
      saveBlob(blob, snapshot.clip.fileName);
    } catch (error) {
      showError(error.message);
    }
  }

  getElement("picture").onclick = () =>
    saveFile(view.clip.stochastic ? createEndPoseImage : createTimelineImage);
  getElement("video").onclick = async () => {
    // The button is not disabled, because that would remove its keyboard focus.
    if (getElement("recording").textContent) return;
    getElement("recording").textContent = "Recording…";
    await saveFile((snapshot) => recordVideo(snapshot, Number(getElement("speed").value)));
    getElement("recording").textContent = "";
  };
}
