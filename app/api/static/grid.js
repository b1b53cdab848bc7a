// The grid of image tiles.

import { cloneTemplate, getElement, setChildText, setText } from "./dom.js";
import { SCORE_FORMATS } from "./scores.js";
import { getVisibleRequests } from "./selection.js";
import { createSourceFormatter, groupByFile, isLowConfidence, isOutOfDistribution, state } from "./state.js";
import { enableArrowNavigation, reconcileChildren } from "./tiles.js";

const STAGE_LABELS = { waiting: "Waiting…", failed: "Failed", cancelled: "Cancelled" };
const grid = getElement("grid");
const tilesByFile = new WeakMap();
const requestsByTile = new WeakMap();
const resultsByTile = new WeakMap();
const updateTabStop = enableArrowNavigation(grid);

export const getTileRequest = (element) => requestsByTile.get(element.closest(".tile"));
export const focusTile = (request) => tilesByFile.get(request.file)?.focus();

export function renderGrid() {
  const { formatSource, hasMultipleSources } = createSourceFormatter();
  const requestCounts = new Map(groupByFile(state.requests).map((requests) => [requests[0].file, requests.length]));
  const describeSource = (request) => {
    const otherCount = requestCounts.get(request.file) - 1;
    return formatSource(request) + (request.result && otherCount ? ` (+${otherCount})` : "");
  };
  grid.hidden = requestCounts.size < 2;
  grid.classList.toggle("mixed", hasMultipleSources);
  reconcileChildren(grid, getVisibleRequests().map((request) => renderTile(request, describeSource(request))));
  updateTabStop();
}

function renderTile(request, source) {
  if (!tilesByFile.has(request.file)) tilesByFile.set(request.file, cloneTemplate("tile"));
  const tile = tilesByFile.get(request.file);
  const isStale =
    requestsByTile.get(tile) !== request || tile.dataset.stage !== request.stage || resultsByTile.get(tile) !== request.result;
  if (isStale) updateTileContent(tile, request);
  requestsByTile.set(tile, request);
  setText(tile.lastElementChild, source);
  tile.lastElementChild.title = source;
  return tile;
}

function updateTileContent(tile, request) {
  const { path, stage, result, model, preview, error } = request;
  const topPrediction = result?.predictions[0];
  tile.dataset.stage = stage;
  resultsByTile.set(tile, result);
  tile.title = [path, topPrediction?.label ?? error].join("\n").trim();
  setChildText(tile, ".name", path.split("/").at(-1));
  setChildText(tile, ".top", topPrediction?.label ?? STAGE_LABELS[stage]);
  setChildText(tile, ".badge", getBadgeText(request));
  setChildText(tile, ".score", topPrediction ? SCORE_FORMATS[model.activation].formatScore(topPrediction.probability) : "");
  Object.assign(tile.querySelector("img"), result ? { src: preview, hidden: false } : { hidden: true });
}

function getBadgeText(request) {
  if (request.stage === "failed") return request.error;
  if (isOutOfDistribution(request)) return "Out of distribution";
  return isLowConfidence(request) ? "Low confidence" : "";
}
