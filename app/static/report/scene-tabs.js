// Shows the sections of the selected scene in a report, and selects that scene in the viewer.

const tabs = document.querySelectorAll(".tabs a");
const viewerScene = document.getElementById("viewer-scene");

for (const tab of tabs) {
  tab.onclick = (event) => {
    event.preventDefault();
    const { scene } = tab.dataset;
    for (const other of tabs) other.ariaCurrent = other === tab ? "page" : null;
    for (const section of document.querySelectorAll("section[data-scene]")) {
      section.hidden = section.dataset.scene !== scene;
    }
    if ([...viewerScene.options].some(({ value }) => value === scene)) {
      viewerScene.value = scene;
      viewerScene.dispatchEvent(new Event("change"));
    }
  };
}
