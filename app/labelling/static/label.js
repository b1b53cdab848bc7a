// The entry point of the labelling page.

import { renderViewMenu } from "./browse.js";
import { renderClassEditor } from "./classes.js";
import { viewer } from "./details.js";
import { addListener } from "./dom.js";
import { getTileImage, renderGroups } from "./groups.js";
import { renderLabelBar } from "./label-bar.js";
import { renderProgress } from "./progress.js";
import { pollStatus, state, views } from "./round.js";
import "./shortcuts.js";

addListener("groups", "click", ({ target }) => {
  if (target.matches(".open")) viewer.openImage(getTileImage(target));
});
addEventListener("beforeunload", (event) => {
  if (state.unsavedIds.size) event.preventDefault();
});

views.push(renderProgress, renderClassEditor, renderViewMenu, renderGroups, viewer.renderDialog, renderLabelBar);
pollStatus();
