// The page's state. Call `updateState` after any change; it schedules one throttled render of all views.

const RENDER_DELAY_MS = 100;

export const state = {
  // The classification requests. A file that was sent to two models has two.
  // A request has file, path, modelName, classes and stage: "waiting", "done", "failed" or "cancelled".
  // A done request also has result, model and preview. A failed or cancelled request has error.
  requests: [],
  // The request for an image that was added alone. Its full prediction is shown on the page.
  singleRequest: null,
  // The number of non-image files in the added directories.
  skippedCount: 0,
  // The metadata from /model-info, keyed by model name.
  models: new Map(),
  selectedModelName: null,
  notice: "",
  retryMessage: "",
  keyPrompt: "",
  classesError: "",
};

export const views = [];
let renderTimer = null;

export function renderViews() {
  clearTimeout(renderTimer);
  renderTimer = null;
  for (const renderView of views) renderView();
}

export function updateState(fields = {}) {
  Object.assign(state, fields);
  renderTimer ??= setTimeout(renderViews, RENDER_DELAY_MS);
}

export const getRequestsByStage = (...stages) => state.requests.filter((request) => stages.includes(request.stage));
export const isOutOfDistribution = (request) => request.result?.familiar === false;
export const isLowConfidence = (request) => request.result?.accepted === false && !isOutOfDistribution(request);
export const groupByFile = (requests) => [...Map.groupBy(requests, ({ file }) => file).values()];
export const countFiles = (requests) => new Set(requests.map(({ file }) => file)).size;
export const getClassList = ({ model, classes }) => (model?.takes_classes ? classes.join(", ") : "");

// `formatSource` names the model, version and class list of a prediction, each only if it varies between predictions.
export function createSourceFormatter() {
  const doneRequests = getRequestsByStage("done");
  const versionsByModel = new Map();
  for (const { result } of doneRequests) {
    if (!versionsByModel.has(result.model)) versionsByModel.set(result.model, new Set());
    versionsByModel.get(result.model).add(result.model_version);
  }
  const hasMultipleModels = versionsByModel.size > 1 || [...versionsByModel.values()].some(({ size }) => size > 1);
  const classLists = [...new Set(doneRequests.map(getClassList).filter(Boolean))];
  const formatSource = (request) => {
    if (!request.result) return "";
    const { model, model_version: version } = request.result;
    const listNumber = classLists.indexOf(getClassList(request)) + 1;
    const parts = [
      versionsByModel.get(model).size > 1 && version.slice(0, 6),
      hasMultipleModels && model,
      classLists.length > 1 && listNumber && `list ${listNumber}: ${getClassList(request)}`,
    ];
    return parts.filter(Boolean).join(" ");
  };
  return { formatSource, hasMultipleSources: hasMultipleModels || classLists.length > 1 };
}

// Returns the cancelled requests whose model is no longer served.
export const getOrphanedRequests = () =>
  getRequestsByStage("cancelled").filter(({ modelName }) => modelName && !state.models.has(modelName));
