// Selects a scene and a window, from the controls or from the URL fragment.

import { getElement, showError, root } from "./dom.js";

const FRAGMENT = /^#window=(.+)\/(\d+)$/;
const RANKS = ["best", "median", "worst"];

// Returns a group of windows for each scene, preceded by one for all scenes if there are several.
function createGroups({ scenes, overall }) {
  function createGroup(name, title, members, getRankedKey) {
    const windows = members.flatMap((scene) => scene.windows.map((item) => ({ ...item, scene })));
    const find = ({ scene, index }) =>
      windows.find((item) => item.scene.name === scene && item.index === index);
    const ranked = Object.fromEntries(RANKS.map((rank) => [rank, find(getRankedKey(rank))]));
    return { name, title, windows, ranked };
  }
  const groups = scenes.map((scene) =>
    createGroup(scene.name, scene.title, [scene], (rank) => ({
      scene: scene.name,
      index: scene[rank],
    })),
  );
  if (scenes.length < 2) return groups;
  return [createGroup("all", "Overall", scenes, (rank) => overall[rank]), ...groups];
}

export function initWindowSelector(listing, onSelect) {
  const [sceneSelect, windowSelect] = [getElement("scene"), getElement("window")];
  const rankButtons = root.querySelectorAll("[data-rank]");
  const groups = createGroups(listing);
  const initialGroup = groups.find(({ name }) => name === root.dataset.initialScene) ?? groups[0];
  let group;
  // The rank that was chosen last, which a change of scene keeps.
  let rank = "median";

  function showWindow(selectedGroup, selected) {
    if (selectedGroup !== group) {
      group = selectedGroup;
      sceneSelect.value = group.name;
      windowSelect.replaceChildren(...group.windows.map(({ id, index }) => new Option(id, index)));
    }
    windowSelect.selectedIndex = group.windows.indexOf(selected);
    for (const button of rankButtons)
      button.ariaPressed = group.ranked[button.dataset.rank] === selected;
    onSelect(selected.scene, selected);
  }

  function selectWindow(selectedGroup, selected) {
    const { scene, index } = selected;
    history.replaceState(null, "", `#window=${encodeURIComponent(scene.name)}/${index}`);
    showWindow(selectedGroup, selected);
  }

  function applyFragment() {
    const [fragment, name, index] = location.hash.match(FRAGMENT) ?? [];
    if (!fragment) return;
    const isLinked = (item) =>
      encodeURIComponent(item.scene.name) === name && item.index === Number(index);
    const candidates = [group ?? initialGroup, ...groups.toReversed()];
    const linkedGroup = candidates.find(({ windows }) => windows.some(isLinked));
    if (linkedGroup) showWindow(linkedGroup, linkedGroup.windows.find(isLinked));
    else showError("The link refers to a window that is not available here.");
    root.scrollIntoView();
  }

  sceneSelect.append(...groups.map(({ title, name }) => new Option(title, name)));
  sceneSelect.onchange = () => {
    const selectedGroup = groups[sceneSelect.selectedIndex];
    selectWindow(selectedGroup, selectedGroup.ranked[rank]);
  };
  windowSelect.onchange = () => selectWindow(group, group.windows[windowSelect.selectedIndex]);
  for (const button of rankButtons) {
    button.onclick = () => {
      rank = button.dataset.rank;
      selectWindow(group, group.ranked[rank]);
    };
  }
  for (const button of root.querySelectorAll("[data-step]")) {
    button.onclick = () => {
      const position = windowSelect.selectedIndex + Number(button.dataset.step);
      selectWindow(group, group.windows.at(position % group.windows.length));
    };
  }
  window.addEventListener("hashchange", applyFragment);
  // A link to the current fragment does not fire hashchange.
  document.addEventListener("click", ({ target }) => {
    if (target.closest("a")?.href === location.href) applyFragment();
  });
  getElement("window-selector").disabled = false;

  applyFragment();
  if (!group) showWindow(initialGroup, initialGroup.ranked[rank]);
}
