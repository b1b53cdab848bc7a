// The image tiles, grouped by predicted labels.

import { addListener, cloneTemplate, formatCount, formatNumber, getElement, setChildText, setText } from "./dom.js";
import { renderViews, saveLabels, state } from "./round.js";
import { SCORE_FORMATS } from "./scores.js";
import { enableArrowNavigation, reconcileChildren } from "./tiles.js";

// The key of any other group is the JSON of its predicted labels.
const REVIEW_GROUP = "review";
const NO_PREDICTION_GROUP = "no prediction";
const QUERY_GROUP = "query";
const wrappersByImage = new WeakMap();
const imagesByWrapper = new WeakMap();
const sectionsByKey = new Map();
const updateTabStop = enableArrowNavigation(getElement("groups"));
// The images in the order in which they inherit the focus, or null until a tile has been focused.
let focusCandidates = null;

export const formatLabels = (labels) => labels.join(" + ") || "None of these";
export const getTileImage = (element) => imagesByWrapper.get(element.closest(".tile-wrapper"));
export const getTile = (image) => wrappersByImage.get(image)?.firstElementChild;
export const focusTile = (image) => getTile(image)?.focus();
export const getVisibleImages = () => [...getElement("groups").querySelectorAll(".tile-wrapper")].map(getTileImage);

function getGroupKey({ labels, predicted_labels: predictedLabels }) {
  if (state.query) return QUERY_GROUP;
  if (labels) return REVIEW_GROUP;
  return predictedLabels ? JSON.stringify(predictedLabels) : NO_PREDICTION_GROUP;
}

// Selecting an image excludes it from its group's confirmation.
function getConfirmableImages(key) {
  if (key === NO_PREDICTION_GROUP || key === QUERY_GROUP) return [];
  return state.images.filter((image) => getGroupKey(image) === key && !state.selectedImages.has(image));
}

export function confirmGroup(member) {
  saveLabels(getConfirmableImages(getGroupKey(member)), (image) => image.labels ?? image.predicted_labels);
}

export function renderGroups() {
  const focusedImage = getTileImage(document.activeElement);
  if (focusedImage) {
    const images = getVisibleImages();
    const index = images.indexOf(focusedImage);
    focusCandidates = [...images.slice(index), ...images.slice(0, index).reverse()];
  }
  const groups = Map.groupBy(state.images, getGroupKey);
  // The order of the groups is stable throughout a round, so that no tile moves under the pointer.
  if (!groups.size) sectionsByKey.clear();
  for (const [key, images] of groups) renderGroup(key, images);
  const sections = [...sectionsByKey].filter(([key]) => groups.has(key)).map(([, section]) => section);
  reconcileChildren(getElement("groups"), sections);
  updateTabStop();
  if (focusCandidates && document.activeElement === document.body) {
    const image = focusCandidates.find((candidate) => state.images.includes(candidate)) ?? getVisibleImages()[0];
    getTile(image)?.focus({ preventScroll: !document.body.classList.contains("keyboard-input") });
  }
}

function getGroupTitle(key, images) {
  if (key === QUERY_GROUP) {
    return `The latest ${formatNumber(images.length)} of ${formatNumber(Math.max(images.length, state.matchCount))}`;
  }
  if (key === REVIEW_GROUP) return "Are these labels correct?";
  if (key === NO_PREDICTION_GROUP) return "No prediction yet";
  return formatLabels(images[0].predicted_labels);
}

function renderGroup(key, images) {
  if (!sectionsByKey.has(key)) sectionsByKey.set(key, cloneTemplate("group"));
  const section = sectionsByKey.get(key);
  const title = getGroupTitle(key, images);
  const button = section.querySelector(".confirm");
  const confirmableCount = getConfirmableImages(key).length;
  setText(section.querySelector("h2"), title);
  setText(button, key === REVIEW_GROUP ? `Keep ${formatCount(confirmableCount, "label")}` : `Confirm ${confirmableCount}`);
  button.hidden = key === NO_PREDICTION_GROUP || key === QUERY_GROUP;
  // Firefox dispatches no key events while a disabled button has the focus.
  if (!confirmableCount) button.blur();
  button.disabled = !confirmableCount;
  button.onclick = () => confirmGroup(images[0]);
  section.querySelector(".grid").ariaLabel = title;
  reconcileChildren(section.querySelector(".grid"), images.map(renderTile));
}

// Returns the tile's wrapper element.
function renderTile(image) {
  if (!wrappersByImage.has(image)) {
    const wrapper = createTileWrapper(image);
    wrappersByImage.set(image, wrapper);
    imagesByWrapper.set(wrapper, image);
  }
  getTile(image).ariaPressed = state.selectedImages.has(image);
  return wrappersByImage.get(image);
}

function createTileWrapper({ id, path, labels, predicted_labels: predictedLabels, probability }) {
  const wrapper = cloneTemplate("tile");
  const alternative = predictedLabels ? `; may be ${formatLabels(predictedLabels)}` : "";
  wrapper.querySelector("img").src = `images/${id}.jpg`;
  wrapper.title = path;
  setChildText(wrapper, ".name", path.split("/").at(-1));
  if (labels) setChildText(wrapper, ".top", `Labelled ${formatLabels(labels)}${alternative}`);
  else if (probability) setChildText(wrapper, ".score", SCORE_FORMATS.softmax.formatScore(probability));
  return wrapper;
}

addListener("groups", "click", ({ target }) => {
  if (!target.closest(".tile")) return;
  const image = getTileImage(target);
  if (state.selectedImages.has(image)) state.selectedImages.delete(image);
  else state.selectedImages.add(image);
  state.undoMessage = "";
  renderViews();
});
