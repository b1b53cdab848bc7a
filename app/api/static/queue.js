// The queue of classification requests, which runs them with bounded concurrency.

import { classifyImage, ModelNotServedError } from "./classify.js";
import { resetOutageTimer } from "./service.js";
import { getOrphanedRequests, getRequestsByStage, state, updateState } from "./state.js";

const MAX_CONCURRENT_REQUESTS = 4;
const queue = [];
const activeControllers = new Set();

export function addFiles(files, skippedCount, classes) {
  const requests = files.map((file) => ({ ...file, modelName: state.selectedModelName, classes }));
  updateState({
    requests: state.requests.concat(requests),
    singleRequest: requests.length === 1 ? requests[0] : null,
    skippedCount: state.skippedCount + skippedCount,
  });
  enqueueRequests(requests);
}

const isForSelectedModel = ({ modelName }) => !modelName || modelName === state.selectedModelName;

// `classes` comes from the Classes box, so it applies only to the selected model's requests.
export function retryRequests(classes) {
  const requests = getRequestsByStage("failed", "cancelled");
  for (const request of requests.filter(isForSelectedModel)) request.classes = classes;
  enqueueRequests(requests);
}

// Reassigns the orphaned requests to the selected model. Only a user action may change a request's model.
export function switchModel(classes) {
  const requests = getOrphanedRequests();
  for (const request of requests) Object.assign(request, { modelName: state.selectedModelName, classes });
  updateState({ notice: "" });
  enqueueRequests(requests);
}

// Returns { file, path } for each of `requests` that has a result, unless its file has a request for the current
// version of the selected model.
export function getReclassifiableFiles(requests) {
  const version = state.models.get(state.selectedModelName)?.version;
  const isCurrent = (request) => isForSelectedModel(request) && (request.result?.model_version ?? version) === version;
  const currentFiles = new Set(state.requests.filter(isCurrent).map(({ file }) => file));
  return requests.filter(({ file, result }) => result && !currentFiles.has(file)).map(({ file, path }) => ({ file, path }));
}

// Repeats every request for the selected model with `classes`.
export function updateClasses(classes) {
  const requests = state.requests.filter(isForSelectedModel);
  for (const request of requests) {
    // `previousState` is restored if the server rejects `classes`.
    if (request.result) request.previousState = { stage: "done", classes: request.classes, result: request.result };
    Object.assign(request, { classes, result: null });
  }
  enqueueRequests(requests.filter(({ stage }) => stage !== "waiting"));
}

export function cancelRequests() {
  queue.length = 0;
  for (const controller of activeControllers) controller.abort();
  activeControllers.clear();
  for (const request of getRequestsByStage("waiting")) Object.assign(request, { stage: "cancelled", error: "Cancelled." });
  updateState({ retryMessage: "" });
}

export function clearRequests() {
  cancelRequests();
  for (const request of state.requests) URL.revokeObjectURL(request.preview);
  updateState({ requests: [], singleRequest: null, skippedCount: 0, notice: "" });
}

function enqueueRequests(requests) {
  resetOutageTimer();
  updateState({ classesError: "" });
  for (const request of requests) {
    Object.assign(request, { stage: "waiting", error: null });
    // A single image is interactive, so it has priority over a queued batch.
    if (requests.length === 1) queue.unshift(request);
    else queue.push(request);
  }
  dispatchRequests();
}

function dispatchRequests() {
  while (queue.length && activeControllers.size < MAX_CONCURRENT_REQUESTS) runRequest(queue.shift());
  updateState(activeControllers.size ? {} : { retryMessage: "" });
}

async function runRequest(request) {
  const controller = new AbortController();
  activeControllers.add(controller);
  const { classes } = request;
  const { error, ...output } = await classifyImage(request, controller.signal).catch((error) => ({ error }));
  if (controller.signal.aborted) return;
  if (classes !== request.classes) {
    // `updateClasses` ran while the request was in flight.
    queue.unshift(request);
  } else if (error?.code === "bad_query") {
    rejectClasses(request, error.message);
  } else if (error) {
    Object.assign(request, { stage: error instanceof ModelNotServedError ? "cancelled" : "failed", error: error.message });
  } else {
    URL.revokeObjectURL(request.preview);
    Object.assign(request, output, { stage: "done", preview: URL.createObjectURL(output.preview), previousState: null });
  }
  activeControllers.delete(controller);
  dispatchRequests();
}

// Also removes the queued requests with the same classes, which the server would reject too.
function rejectClasses(rejectedRequest, message) {
  const requests = [rejectedRequest, ...queue.filter(({ classes }) => classes === rejectedRequest.classes)];
  for (const request of requests) Object.assign(request, request.previousState ?? { stage: "failed", error: message });
  const remainingRequests = queue.filter(({ stage }) => stage === "waiting");
  queue.length = 0;
  queue.push(...remainingRequests);
  updateState({ classesError: message });
}
