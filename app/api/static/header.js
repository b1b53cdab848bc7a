// The model name or picker, the model's metadata and classes, and the API key form.

import { addListener, createListItem, formatCount, formatNumber, getElement, setText } from "./dom.js";
import { SCORE_FORMATS } from "./scores.js";
import { setApiKey } from "./service.js";
import { state, updateState } from "./state.js";

const BUNDLED_MODEL_NAME = "mixer-cifar10";
// With more labels than this, the header shows examples and a search box.
const MAX_INLINE_LABELS = 12;
let renderedModel;

export function renderHeader() {
  const isNewKeyPrompt = state.keyPrompt && getElement("key-form").hidden;
  setText(getElement("key-prompt"), state.keyPrompt);
  getElement("key-form").hidden = !state.keyPrompt;
  if (isNewKeyPrompt) {
    getElement("key").focus();
    getElement("key").select();
  }

  setText(getElement("classes-error"), state.classesError);
  getElement("classes").ariaInvalid = Boolean(state.classesError);

  const model = state.models.get(state.selectedModelName);
  if (model === renderedModel) return;
  renderedModel = model;
  const { name, labels } = model;
  const options = [...state.models.keys()].map((modelName) => new Option(modelName, modelName, false, modelName === name));
  getElement("picker").replaceChildren(...options);
  getElement("picker").hidden = state.models.size === 1;
  getElement("model-name").hidden = state.models.size > 1;
  getElement("model-name").textContent = name;
  getElement("model-metadata").textContent = [
    model.architecture,
    `${model.parameters.toLocaleString("en", { notation: "compact" })} parameters`,
    `${[model.preprocessing.size].flat().join(" × ")} px`,
    `${model.device}, ${model.precision}`,
  ].join(" · ");
  const isInline = labels.length <= MAX_INLINE_LABELS;
  const examples = labels.slice(0, isInline ? undefined : 3).map((label) => label.split(",")[0]);
  const classCount = formatCount(labels.length, "class", "classes");
  const classSummary = `${isInline ? `only ${classCount}:` : `${classCount}, such as`} ${examples.join(", ")}`;
  const scope =
    model.familiarity_threshold === null ? SCORE_FORMATS[model.activation].scope : "It flags out-of-distribution images.";
  getElement("model-scope").textContent = `It predicts ${classSummary}. ${scope}`;
  getElement("class-search").hidden = isInline;
  getElement("hint").hidden = name !== BUNDLED_MODEL_NAME;
  getElement("model").hidden = model.takes_classes;
  getElement("classes-form").hidden = !model.takes_classes;
  renderLabels();
}

function renderLabels() {
  const searchText = getElement("search").value.trim().toLowerCase();
  const matches = renderedModel.labels.filter((label) => label.toLowerCase().includes(searchText));
  matches.sort(new Intl.Collator("en", { numeric: true }).compare);
  getElement("labels").replaceChildren(...matches.map(createListItem));
  getElement("matches").textContent = searchText
    ? `${formatNumber(matches.length)} of ${formatNumber(renderedModel.labels.length)} match`
    : "List them all";
}

export function parseClassesInput() {
  const names = getElement("classes").value.split(",").map((name) => name.trim());
  return [...new Set(names.filter(Boolean))];
}

addListener("search", "input", ({ target }) => {
  getElement("listing").open = Boolean(target.value);
  renderLabels();
});
addListener("classes", "input", () => updateState({ classesError: "" }));
addListener("picker", "change", ({ target }) => updateState({ selectedModelName: target.value }));
addListener("key-form", "submit", (event) => {
  event.preventDefault();
  getElement("key-form").hidden = true;
  setApiKey(getElement("key").value.trim());
});
