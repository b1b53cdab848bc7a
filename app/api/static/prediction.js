// Renders an image's full prediction, both on the page and in the viewer dialog.

import { cloneTemplate, setChildText } from "./dom.js";
import { renderOverlay } from "./overlay.js";
import { SCORE_FORMATS } from "./scores.js";

const renderedInputs = new WeakMap();

// Renders the prediction of each of one image's `requests`. Returns whether anything changed.
export function renderPredictions(container, requests) {
  const inputs = requests.flatMap((request) => [request, request.stage, request.result]);
  const previous = renderedInputs.get(container) ?? [];
  if (inputs.length === previous.length && inputs.every((input, index) => input === previous[index])) return false;
  renderedInputs.set(container, inputs);
  container.classList.toggle("comparison", requests.length > 1);
  container.replaceChildren(...requests.map(createPrediction));
  return true;
}

function createPrediction(request) {
  const { path, result, model, error } = request;
  const element = cloneTemplate("prediction");
  const isFlagged = Boolean(error) || result?.familiar === false || result?.accepted === false;
  setChildText(element, "h2", path);
  element.querySelector(".prediction-status").classList.toggle("error", isFlagged);
  if (!result) {
    setChildText(element, ".source", request.modelName ?? "");
    setChildText(element, ".prediction-status", error ?? "Classifying…");
    return element;
  }
  const { image, patch_shapes: shapes } = result;
  const { formatScore, description } = SCORE_FORMATS[model.activation];
  const imageInfo = `${image.format}, ${image.width} × ${image.height}`;
  setChildText(element, ".source", `${imageInfo} · ${result.model}, version ${result.model_version}`);
  setChildText(element, ".prediction-status", describeThresholds(result, model));
  element.querySelector(".bars").dataset.activation = model.activation;
  for (const { label, probability } of result.predictions) {
    const bar = cloneTemplate("bar");
    setChildText(bar, ".label", label);
    setChildText(bar, ".score", formatScore(probability));
    bar.style.setProperty("--score", probability);
    element.querySelector(".bars").append(bar);
  }
  setChildText(element, ".score-description", description);
  if (shapes) {
    const lines = ["input", "projected", "tokens"].map((name) => `${name.padEnd(10)}[${shapes[name].join(", ")}]`);
    setChildText(element, ".shapes", [`Patches of ${shapes.patch_size} px`, ...lines].join("\n"));
  }
  renderOverlay(element.querySelector("figure"), request);
  return element;
}

// Describes the result's position relative to the confidence threshold and the out-of-distribution threshold.
function describeThresholds({ accepted, familiar: isInDistribution, familiarity: similarity }, model) {
  const sentences = [];
  if (accepted !== undefined) {
    const threshold = SCORE_FORMATS[model.activation].formatScore(model.min_probability);
    sentences.push(`${accepted ? "Accepted" : "Not accepted"} (confidence threshold ${threshold}).`);
  }
  if (isInDistribution !== undefined) {
    const status = isInDistribution ? "Similar to the training images" : "Out of distribution: probably none of these";
    sentences.push(`${status} (similarity ${similarity.toFixed(3)}, threshold ${model.familiarity_threshold.toFixed(3)}).`);
  }
  return sentences.join(" ");
}
