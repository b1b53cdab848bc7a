// The entry point of the service's page: registers the event listeners and the views.

import { findClassesError } from "./classify.js";
import { formatCsv } from "./csv.js";
import { addListener, formatCount, getElement } from "./dom.js";
import { collectDroppedFiles, collectListedFiles } from "./files.js";
import { focusTile, getTileRequest, renderGrid } from "./grid.js";
import { parseClassesInput, renderHeader } from "./header.js";
import { getModel, loadModels } from "./models.js";
import { renderPredictions } from "./prediction.js";
import {
  addFiles,
  cancelRequests,
  clearRequests,
  getReclassifiableFiles,
  retryRequests,
  switchModel,
  updateClasses,
} from "./queue.js";
import { getVisibleRequests, renderFilter, resetFilter } from "./selection.js";
import { countFiles, groupByFile, renderViews, state, updateState, views } from "./state.js";
import { renderStatus } from "./status.js";
import { createViewer } from "./viewer.js";

const NO_IMAGES_MESSAGE = "No images were found. Add image files, or a folder that contains some.";
const viewer = createViewer(getVisibleRequests, renderFilePredictions, focusTile);

// Renders the predictions of every request for the file of `request`. Returns whether anything changed.
function renderFilePredictions(container, request) {
  return renderPredictions(container, request ? state.requests.filter(({ file }) => file === request.file) : []);
}

function handleFiles({ files, skippedCount }) {
  if (!files.length) return updateState({ notice: NO_IMAGES_MESSAGE });
  if (state.notice === NO_IMAGES_MESSAGE) updateState({ notice: "" });
  getElement("viewer").close();
  addFiles(files, skippedCount, parseClassesInput());
  resetFilter();
  renderViews();
  if (!state.singleRequest) scrollToElement(getElement("status"));
}

function scrollToElement(element) {
  const { top, bottom } = element.getBoundingClientRect();
  if (state.keyPrompt || (top >= 0 && bottom <= innerHeight)) return;
  // Show the status bar above `element` too, if both fit in the viewport.
  getElement("results").scrollIntoView();
  element.scrollIntoView({ block: "nearest" });
}

function renderSingleRequest() {
  const container = getElement("single");
  container.hidden = !state.singleRequest;
  const hasChanged = renderFilePredictions(container, state.singleRequest);
  if (hasChanged && state.singleRequest) scrollToElement(container);
}

function downloadCsv() {
  const text = formatCsv(groupByFile(state.requests).flat(), (request) => request.model ?? getModel(request.modelName));
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "predictions.csv" }).click();
  URL.revokeObjectURL(href);
}

for (const id of ["files", "folder"]) {
  addListener(`choose-${id}`, "click", () => getElement(id).click());
  addListener(id, "change", ({ target }) => {
    handleFiles(collectListedFiles(target.files));
    target.value = "";
  });
}
addEventListener("paste", ({ clipboardData: { files } }) => {
  if (files.length) handleFiles(collectListedFiles(files));
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, async (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") handleFiles(await collectDroppedFiles(event.dataTransfer));
  });
}
for (const id of ["filter", "sort"]) {
  addListener(id, "change", () => {
    updateState({ singleRequest: null });
    renderViews();
  });
}
// Each of these buttons is hidden by its own action, so the focus moves to a visible one.
for (const [id, action, nextFocusId] of [
  ["cancel", cancelRequests, "retry"],
  ["retry", retryRequests, "cancel"],
  ["switch", switchModel, "cancel"],
]) {
  addListener(id, "click", () => {
    action(parseClassesInput());
    renderViews();
    getElement(nextFocusId).focus();
  });
}
addListener("clear", "click", () => {
  const subject = formatCount(countFiles(state.requests), "image and its prediction", "images and their predictions");
  if (!confirm(`Discard ${subject}?`)) return;
  clearRequests();
  renderViews();
  getElement("choose-files").focus();
});
// The page persists nothing, so unloading it discards the predictions.
addEventListener("beforeunload", (event) => {
  if (state.requests.length) event.preventDefault();
});
addListener("reclassify", "click", () => {
  addFiles(getReclassifiableFiles(getVisibleRequests()), 0, parseClassesInput());
  renderViews();
});
addListener("dismiss", "click", () => updateState({ notice: "" }));
addListener("grid", "click", ({ target }) => {
  const request = getTileRequest(target);
  if (request) viewer.openImage(request);
});
addListener("download", "click", downloadCsv);
addListener("classes-form", "submit", (event) => {
  event.preventDefault();
  const classes = parseClassesInput();
  const classesError = findClassesError(classes, getModel(state.selectedModelName));
  if (classesError) updateState({ classesError });
  else updateClasses(classes);
});

views.push(renderHeader, renderStatus, renderFilter, renderGrid, renderSingleRequest, viewer.renderDialog);
loadModels().catch((error) => updateState({ retryMessage: "", notice: error.message }));
