// The editor that adds, renames, merges and deletes classes.

import { addListener, cloneTemplate, formatCount, getElement, setText } from "./dom.js";
import { editClasses, getClassKey, renderViews, state } from "./round.js";

let renderedClassKey = null;

export function renderClassEditor() {
  const { status } = state;
  if (!status) return;
  if (renderedClassKey !== getClassKey(status)) {
    renderedClassKey = getClassKey(status);
    getElement("class-list").replaceChildren(...status.classes.map(createClassRow));
    getElement("class-editor").open ||= status.classes.length < 2;
  }
  status.classes.forEach(({ image_count: imageCount }, index) => {
    setText(getElement("class-list").children[index].querySelector("span"), formatCount(imageCount, "image"));
  });
}

function createClassRow({ name }, index) {
  const row = cloneTemplate("class-row");
  const input = Object.assign(row.querySelector("input"), { value: name, ariaLabel: `Name of ${name}` });
  row.addEventListener("submit", (event) => {
    event.preventDefault();
    if (input.value !== name) editClasses("classes", { name: input.value, old_name: name });
  });
  const deleteButton = Object.assign(row.querySelector(".delete"), { ariaLabel: `Delete ${name}` });
  deleteButton.addEventListener("click", () => {
    const imageCount = state.status.classes[index].image_count;
    if (imageCount && !confirm(`Delete ${name}? ${formatCount(imageCount, "image")} will lose that label.`)) return;
    editClasses("classes/delete", { name });
  });
  return row;
}

addListener("new-class", "submit", (event) => {
  event.preventDefault();
  editClasses("classes", { name: event.target.querySelector("input").value });
  event.target.reset();
});
addListener("class-editor", "input", () => {
  state.actionError = "";
  renderViews();
});
