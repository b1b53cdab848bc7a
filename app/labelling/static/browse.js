// The menu that switches between the images to label and the labelled images of one class.

import { addListener, formatNumber, getElement, setText } from "./dom.js";
import { setQuery, state } from "./round.js";

const PAGE_SIZE = 48;
const menu = getElement("view");
const encodeLabels = (labels) => JSON.stringify(labels);

export function renderViewMenu() {
  const { status, query, images, matchCount } = state;
  if (!status) return;
  const entries = [
    ["", "Images to label"],
    ...status.classes.map(({ name, image_count: count }) => [encodeLabels([name]), `${name} (${formatNumber(count)})`]),
    [encodeLabels([]), `None of these (${formatNumber(status.no_class_count)})`],
    [encodeLabels(null), `Skipped (${formatNumber(status.skipped_count)})`],
  ];
  // The options are updated in place, so that an open menu stays usable.
  menu.length = entries.length;
  entries.forEach(([value, text], index) => {
    menu.options[index].value = value;
    setText(menu.options[index], text);
  });
  const selectedValue = query ? encodeLabels(query.labels) : "";
  if (menu.value !== selectedValue) menu.value = selectedValue;
  getElement("more").hidden = !(query && images.length && matchCount > query.limit);
}

addListener("view", "change", () => setQuery(menu.value ? { labels: JSON.parse(menu.value), limit: PAGE_SIZE } : null));
addListener("more", "click", () => setQuery({ ...state.query, limit: state.query.limit + PAGE_SIZE }, true));
