// The keyboard shortcuts.

import { viewer } from "./details.js";
import { getElement } from "./dom.js";
import { confirmGroup, focusTile, getTile, getTileImage, getVisibleImages } from "./groups.js";
import {
  applyDraft,
  applyLabels,
  canSkip,
  getTargetImages,
  handleUndo,
  hasDraft,
  selectClass,
  setImplicitSelection,
  toggleDraft,
} from "./label-bar.js";
import { renderViews, state } from "./round.js";

// Debounce intervals. A repeated press within one would label images that the user has had no time to see.
const ENTER_DEBOUNCE_MS = 500;
const LABEL_KEY_DEBOUNCE_MS = 200;
let previousPress = { key: null, timeStamp: 0 };
// The keys pressed while an undo is pending. They apply to the image that it restores.
let deferredKeys = [];

// Returns the action of a key that applies to the selected images, or else to the focused image.
function getLabelAction(key) {
  const numberedClass = /^[1-9]$/.test(key) && state.status?.classes[key - 1];
  if (numberedClass) return () => selectClass(numberedClass.name);
  if (key === "n") return () => applyLabels([]);
  if (key === "s" && canSkip()) return () => applyLabels(null);
  if (key === "m") return toggleDraft;
  if (key === "/" && !getElement("find").hidden) return () => getElement("find").focus();
}

function getAction(key) {
  const focusedImage = getTileImage(document.activeElement);
  const labelAction = getLabelAction(key);
  if (labelAction && (getTargetImages().length || !focusedImage)) return labelAction;
  if (key === "u") return undoAndReplayKeys;
  if (key === "enter" && hasDraft() && (focusedImage || !document.activeElement.matches("#label-bar button"))) return applyDraft;
  if (key === "escape" && !viewer.getCurrentImage()) return () => state.selectedImages.clear();
  if (key.startsWith("arrow") && !focusedImage && !viewer.getCurrentImage()) return () => focusTile(getVisibleImages()[0]);
  if (!focusedImage) return;
  if (key === "o") return () => viewer.openImage(focusedImage);
  if (key === "enter") {
    return () => {
      if (ensureTileVisible(focusedImage)) confirmGroup(focusedImage);
    };
  }
  if (!labelAction) return;
  return () => {
    if (!ensureTileVisible(focusedImage)) return;
    setImplicitSelection(focusedImage);
    labelAction();
  };
}

// Scrolls the tile of `image` into the viewport if necessary. Returns whether it was already visible.
function ensureTileVisible(image) {
  const { top, bottom } = getTile(image).getBoundingClientRect();
  const isVisible = bottom > 0 && top < getElement("label-bar").getBoundingClientRect().top;
  if (!isVisible) getTile(image).scrollIntoView({ block: "nearest" });
  return isVisible;
}

async function undoAndReplayKeys() {
  await handleUndo();
  const keys = deferredKeys;
  deferredKeys = [];
  // After any other key, such as an arrow, the intended image is unknown.
  if (keys.every((key) => key === "u" || getLabelAction(key))) keys.forEach(runAction);
}

function runAction(key) {
  if (state.pendingUndoCount) deferredKeys.push(key);
  else getAction(key)?.();
  renderViews();
}

function isRepeatedPress(key, { repeat, timeStamp }) {
  const isDebounced = key === "enter" || (getLabelAction(key) && key !== "m");
  const intervalMs = key === "enter" ? ENTER_DEBOUNCE_MS : LABEL_KEY_DEBOUNCE_MS;
  return repeat || (isDebounced && key === previousPress.key && timeStamp - previousPress.timeStamp < intervalMs);
}

addEventListener("keydown", (event) => {
  const hasModifier = event.ctrlKey || event.metaKey;
  let key = event.key.toLowerCase();
  if (hasModifier) key = key === "z" ? "u" : null;
  if (!key || event.altKey) return;
  document.body.classList.add("keyboard-input");
  const isIgnored = isRepeatedPress(key, event);
  if (!isIgnored) previousPress = { key, timeStamp: event.timeStamp };
  if (event.target.matches("input[type=text], input[type=search], select")) return;
  if (!getAction(key) && !state.pendingUndoCount) return;
  event.preventDefault();
  if (!isIgnored) runAction(key);
});
addEventListener("pointerdown", () => {
  document.body.classList.remove("keyboard-input");
  previousPress = { key: null, timeStamp: 0 };
  deferredKeys = [];
});
