// Keeps the metadata of the served models current.

import { fetchOnce, fetchWithRetry } from "./service.js";
import { state, updateState } from "./state.js";

const POLL_INTERVAL_MS = 5000;
let pendingLoad = null;
let wasUnreachable = false;

export const getModel = (name) => state.models.get(name);
const serializeVersions = (models) => JSON.stringify(models.map(({ name, version }) => [name, version]));

// Detects a reload or restart while the page is idle. A fast restart may change only the limits, which the model
// list does not show, so `force` reloads the metadata even if the versions are equal.
export async function pollModels(force = false) {
  if (document.hidden || pendingLoad || !state.models.size) return;
  const servedModels = (await fetchOnce("models"))?.models;
  if (servedModels) {
    const hasChanged = serializeVersions(servedModels) !== serializeVersions([...state.models.values()]);
    if (force || wasUnreachable || hasChanged) loadModels().catch(() => {});
  }
  wasUnreachable = !servedModels;
}

setInterval(pollModels, POLL_INTERVAL_MS);
addEventListener("focus", () => pollModels(true));

// Concurrent callers share one request.
export function loadModels() {
  pendingLoad ??= fetchModels().finally(() => {
    pendingLoad = null;
  });
  return pendingLoad;
}

export async function waitForModels() {
  if (pendingLoad || !state.models.size) await loadModels();
}

async function fetchModels() {
  const { models: servedModels } = await fetchWithRetry("models");
  const metadata = await Promise.all(
    servedModels.map(({ name }) => fetchWithRetry(`model-info?${new URLSearchParams({ model: name })}`)),
  );
  const previousModels = state.models;
  const models = new Map(metadata.map((model) => [model.name, model]));
  const selectedModelName = models.has(state.selectedModelName) ? state.selectedModelName : metadata[0].name;
  const changeMessages = [...previousModels.values()].flatMap(({ name, version }) => {
    const current = models.get(name);
    if (!current) return `${name} is no longer served.`;
    return current.version === version ? [] : `${name} is now version ${current.version}.`;
  });
  updateState({ models, selectedModelName });
  // Before the first successful load, any notice is the error of a failed load.
  if (!previousModels.size) updateState({ notice: "" });
  if (changeMessages.length) updateState({ notice: changeMessages.join(" ") });
}
