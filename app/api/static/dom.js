// DOM helpers. File names, labels and server messages are only ever assigned to textContent, never parsed as HTML.

export const getElement = (id) => document.getElementById(id);
export const addListener = (id, type, listener) => getElement(id).addEventListener(type, listener);
export const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
export const createListItem = (textContent) => Object.assign(document.createElement("li"), { textContent });
export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatNumber(count)} ${count === 1 ? singular : plural}`;

// Skips an assignment of equal text, which a screen reader would announce again.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function setChildText(parent, selector, text) {
  parent.querySelector(selector).textContent = text;
}

// The first click of a double click often moves another control under the pointer, so the second click is
// suppressed if its target differs. It is also suppressed on a control within [data-single-click].
const DOUBLE_TAP_MS = 350;
const DOUBLE_TAP_DISTANCE_PX = 24;
let firstClick = null;
let isTouch = false;

function isSecondClick({ detail, timeStamp, clientX, clientY }) {
  if (!firstClick || !detail) return false;
  // Not every touch browser counts taps in `detail`.
  const isNear = Math.hypot(clientX - firstClick.clientX, clientY - firstClick.clientY) < DOUBLE_TAP_DISTANCE_PX;
  return detail > 1 || (isTouch && isNear && timeStamp - firstClick.timeStamp < DOUBLE_TAP_MS);
}

function filterClick(event) {
  const { target, timeStamp, clientX, clientY } = event;
  const control = target.closest("button, label, summary, .image-stack") ?? target;
  // A label forwards its click to its input.
  if (target.matches("label > input")) return;
  if (!isSecondClick(event)) {
    if (event.detail) firstClick = { control, timeStamp, clientX, clientY };
  } else if (control !== firstClick.control || control.closest("[data-single-click]")) {
    event.preventDefault();
    event.stopPropagation();
  }
}

function recordPointerType({ pointerType }) {
  isTouch = pointerType === "touch";
}

addEventListener("pointerdown", recordPointerType, { capture: true });
addEventListener("click", filterClick, { capture: true });
