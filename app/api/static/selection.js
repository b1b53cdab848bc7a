// The filter and the sort order, which determine the visible images.

import { formatNumber, getElement, setText } from "./dom.js";
import { createSourceFormatter, groupByFile, isLowConfidence, isOutOfDistribution, state } from "./state.js";

const ALL_IMAGES = "All images";
const OUT_OF_DISTRIBUTION = "Out of distribution";
const LOW_CONFIDENCE = "Low confidence";
const FAILED = "Failed";
const FIXED_FILTERS = [ALL_IMAGES, OUT_OF_DISTRIBUTION, LOW_CONFIDENCE, FAILED];
const LABEL_PREFIX = "label:";
const SOURCE_PREFIX = "Predicted by ";

// Returns null if every prediction has the same source, in which case there is no filter by source.
function createSourceFilterFormatter() {
  const { formatSource, hasMultipleSources } = createSourceFormatter();
  return hasMultipleSources ? formatSource : null;
}

function getMatchingFilters(request, formatSource) {
  const filters = [ALL_IMAGES];
  if (request.result && formatSource) filters.push(SOURCE_PREFIX + formatSource(request));
  if (request.stage === "failed") filters.push(FAILED);
  // The predicted label of an out-of-distribution image is probably wrong, so it matches no label filter.
  if (isOutOfDistribution(request)) return new Set([...filters, OUT_OF_DISTRIBUTION]);
  if (isLowConfidence(request)) filters.push(LOW_CONFIDENCE);
  // An image matches its top label and, for a multi-label model, every other positive label.
  const isPositive = ({ probability }, rank) => !rank || (request.model.activation === "sigmoid" && probability >= 0.5);
  const labelFilters = request.result?.predictions.filter(isPositive).map(({ label }) => LABEL_PREFIX + label) ?? [];
  return new Set([...filters, ...labelFilters]);
}

export function renderFilter() {
  const menu = getElement("filter");
  const fileCounts = new Map([[ALL_IMAGES, 0]]);
  const formatSource = createSourceFilterFormatter();
  for (const requests of groupByFile(state.requests)) {
    const filters = new Set(requests.flatMap((request) => [...getMatchingFilters(request, formatSource)]));
    for (const filter of filters) fileCounts.set(filter, (fileCounts.get(filter) ?? 0) + 1);
  }
  const getFiltersByPrefix = (prefix) =>
    [...fileCounts.keys()].filter((filter) => filter.startsWith(prefix)).sort(new Intl.Collator("en").compare);
  const orderedFilters = [
    ...FIXED_FILTERS.filter((filter) => fileCounts.has(filter)),
    ...getFiltersByPrefix(SOURCE_PREFIX),
    ...getFiltersByPrefix(LABEL_PREFIX),
  ];
  // The options are updated in place, so that an open menu stays usable while predictions arrive.
  for (const option of [...menu.options]) if (!fileCounts.has(option.value)) option.remove();
  orderedFilters.forEach((filter, index) => {
    if (menu.options[index]?.value !== filter) menu.add(new Option("", filter), index);
    setText(menu.options[index], `${filter.replace(LABEL_PREFIX, "")} (${formatNumber(fileCounts.get(filter))})`);
  });
}

export function resetFilter() {
  getElement("filter").value = ALL_IMAGES;
}

// Returns each file's latest request that matches the filter, in the selected sort order.
export function getVisibleRequests() {
  const filter = getElement("filter").value;
  const sortDirection = Number(getElement("sort").value);
  const formatSource = createSourceFilterFormatter();
  const isMatch = (request) => getMatchingFilters(request, formatSource).has(filter);
  const requests = groupByFile(state.requests).flatMap((fileRequests) => fileRequests.findLast(isMatch) ?? []);
  const getSortKey = ({ result }) => (result ? sortDirection * result.predictions[0].probability : Number.MAX_VALUE);
  return sortDirection ? requests.sort((a, b) => getSortKey(a) - getSortKey(b)) : requests;
}
