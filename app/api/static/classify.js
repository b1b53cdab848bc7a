// Classifies one image, and returns the result with the metadata of the model version that produced it.

import { formatNumber } from "./dom.js";
import { getModel, loadModels, waitForModels } from "./models.js";
import { fetchWithRetry } from "./service.js";
import { state } from "./state.js";

const DISPLAYED_INCLUDES = ["preview", "heatmap", "patch_shapes"];
// These error codes mean that the cached model metadata is stale.
const STALE_METADATA_CODES = ["unknown_model", ...DISPLAYED_INCLUDES.map((name) => `${name}_unavailable`)];
const MAX_ATTEMPTS = 4;
const TOO_FEW_CLASSES_MESSAGE = "Enter at least two classes in the Classes box, separated by commas.";

export class ModelNotServedError extends Error {}

// Returns the reason that `classes` is invalid for `model`, or an empty string. The server validates lengths.
export function findClassesError(classes, model) {
  if (!model.takes_classes) return "";
  if (classes.some((name) => name.includes(";"))) return "Separate the classes with commas, not semicolons.";
  return classes.length < (model.activation === "softmax" ? 2 : 1) ? TOO_FEW_CLASSES_MESSAGE : "";
}

export async function classifyImage(request, signal) {
  const { file, classes } = request;
  if (!file.size) throw new Error("The file is empty.");
  await waitForModels();
  request.modelName ??= state.selectedModelName;
  const { modelName } = request;
  for (let attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
    const model = getModel(modelName);
    if (!model) throw new ModelNotServedError(`${modelName} is no longer served.`);
    const include = DISPLAYED_INCLUDES.filter((name) => model.includes.includes(name));
    const zeroShotParameters = model.takes_classes ? { classes: JSON.stringify(classes) } : {};
    const classesError = findClassesError(classes, model);
    if (classesError) throw Object.assign(new Error(classesError), { code: "bad_query" });
    // A server restart may have raised `max_body_bytes`.
    if (file.size > model.limits.max_body_bytes) await loadModels();
    const body = await readFile(file, (getModel(modelName) ?? model).limits.max_body_bytes);
    try {
      const query = new URLSearchParams({ model: model.name, include, ...zeroShotParameters });
      const { preview, ...result } = await fetchWithRetry(`predict?${query}`, { body, signal });
      if (result.model_version === model.version) return { result, model, preview: decodeDataUrl(preview) };
    } catch (error) {
      if (!STALE_METADATA_CODES.includes(error.code)) throw error;
    }
    if (model === getModel(modelName)) await loadModels();
  }
  throw new Error(`The model changed during each of ${MAX_ATTEMPTS} attempts. Retry when it has stopped reloading.`);
}

const formatMib = (byteCount) => `${formatNumber(Math.ceil((10 * byteCount) / 2 ** 20) / 10)} MiB`;

// The file is read before the upload, because fetch reports a missing file as a network error.
async function readFile(file, maxBytes) {
  if (file.size > maxBytes) {
    throw new Error(`The file is ${formatMib(file.size)}, which exceeds this service's limit of ${formatMib(maxBytes)}.`);
  }
  return file.arrayBuffer().catch(() => {
    throw new Error("The file cannot be read; it may have been moved or changed. Add it again.");
  });
}

// Returns a Blob, which the browser stores outside the JavaScript heap.
function decodeDataUrl(dataUrl) {
  const binaryString = atob(dataUrl.slice(dataUrl.indexOf(",") + 1));
  const bytes = new Uint8Array(binaryString.length).map((_, index) => binaryString.charCodeAt(index));
  return new Blob([bytes], { type: "image/jpeg" });
}
