// The bar of buttons that label the selected images, or the image in the viewer.

import { viewer } from "./details.js";
import { addListener, formatCount, getElement, setText } from "./dom.js";
import { focusTile, getTile } from "./groups.js";
import { getClassKey, renderViews, saveLabels, state, undoLastStep } from "./round.js";

export const NUMBERED_CLASS_COUNT = 9;
// The classes selected so far in multi-label mode, or null in single-label mode.
let draftLabels = null;
// The focused image that a shortcut selected. It is deselected if no label is applied.
let implicitSelection = null;
let renderedClassKey = null;

export const hasDraft = () => Boolean(draftLabels);
export const getTargetImages = () => (viewer.getCurrentImage() ? [viewer.getCurrentImage()] : [...state.selectedImages]);
// A query returns only annotated images, for which skipping has no effect.
export const canSkip = () => !state.query;

export function setImplicitSelection(image) {
  implicitSelection = image;
  state.selectedImages.add(image);
}

function clearImplicitSelection() {
  if (draftLabels) return;
  state.selectedImages.delete(implicitSelection);
  implicitSelection = null;
}

export function applyLabels(labels) {
  const images = getTargetImages();
  draftLabels = null;
  clearImplicitSelection();
  // Firefox dispatches no key events while a disabled button has the focus.
  if (getElement("label-bar").contains(document.activeElement)) document.activeElement.blur();
  saveLabels(images, () => labels);
}

export function applyDraft() {
  if (draftLabels.size) applyLabels([...draftLabels]);
}

export function selectClass(name) {
  if (!draftLabels) applyLabels([name]);
  else if (draftLabels.has(name)) draftLabels.delete(name);
  else draftLabels.add(name);
  renderViews();
}

export function toggleDraft() {
  draftLabels = draftLabels ? null : new Set();
  clearImplicitSelection();
  renderViews();
}

export async function handleUndo() {
  draftLabels = null;
  const image = await undoLastStep();
  if (!image) return;
  if (viewer.getCurrentImage()) return viewer.openImage(image);
  focusTile(image);
  getTile(image).scrollIntoView({ block: "nearest" });
}

export function renderLabelBar() {
  const targetCount = state.pendingUndoCount ? 0 : getTargetImages().length;
  const subject = viewer.getCurrentImage() ? "this image" : formatCount(targetCount, "selected image");
  const hint = state.query ? "Select images to correct them." : "Select and label wrong images, then confirm the rest.";
  setText(getElement("notice"), state.actionError);
  setText(getElement("undo-message"), state.undoMessage);
  setText(getElement("prompt"), targetCount ? `Label ${subject} as:` : hint);
  if (state.status && renderedClassKey !== getClassKey(state.status)) {
    renderedClassKey = getClassKey(state.status);
    getElement("class-buttons").replaceChildren(...state.status.classes.map(createClassButton));
    getElement("find").hidden = state.status.classes.length <= NUMBERED_CLASS_COUNT;
  }
  if (!targetCount) draftLabels = null;
  const classButtons = [...getElement("class-buttons").children];
  for (const button of classButtons) {
    button.hidden = !button.value.toLowerCase().includes(getSearchText());
    button.ariaPressed = draftLabels ? draftLabels.has(button.value) : null;
  }
  for (const button of [...classButtons, ...["none", "skip", "multi-label"].map(getElement)]) button.disabled = !targetCount;
  getElement("label-bar").classList.toggle("idle", !targetCount);
  getElement("none").hidden = hasDraft();
  getElement("skip").hidden = hasDraft() || !canSkip();
  getElement("multi-label").ariaPressed = hasDraft();
  Object.assign(getElement("apply"), { hidden: !draftLabels, disabled: !draftLabels?.size });
  getElement("undo").disabled = !state.status?.can_undo && !state.unsavedIds.size;
}

const getSearchText = () => getElement("find").value.trim().toLowerCase();

function createClassButton({ name }, index) {
  const button = Object.assign(document.createElement("button"), { value: name, onclick: () => selectClass(name) });
  const shortcut = Object.assign(document.createElement("kbd"), { textContent: index + 1, ariaHidden: true });
  button.append(...(index < NUMBERED_CLASS_COUNT ? [shortcut] : []), name);
  return button;
}

function handleSearchKey({ key, target }) {
  const names = [...getElement("class-buttons").children].filter(({ hidden }) => !hidden).map(({ value }) => value);
  const match = getSearchText() && (names.find((name) => name.toLowerCase() === getSearchText()) ?? names[0]);
  if (!(key === "Escape" || (key === "Enter" && match))) return;
  target.value = "";
  if (key === "Enter") selectClass(match);
  target.blur();
  renderViews();
}

addListener("none", "click", () => applyLabels([]));
addListener("skip", "click", () => applyLabels(null));
addListener("multi-label", "click", toggleDraft);
addListener("apply", "click", applyDraft);
addListener("undo", "click", handleUndo);
addListener("find", "input", renderViews);
addListener("find", "keydown", handleSearchKey);
addListener("groups", "focusin", () => {
  if (!state.selectedImages.has(implicitSelection)) return;
  clearImplicitSelection();
  queueMicrotask(renderViews);
});
