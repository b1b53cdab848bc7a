// The viewer's content for one image: its scores, its heat map and its nearest labelled neighbors.

import { cloneTemplate, getElement, setChildText } from "./dom.js";
import { focusTile, formatLabels, getVisibleImages } from "./groups.js";
import { visibleLayers } from "./overlay.js";
import { renderPredictions } from "./prediction.js";
import { fetchJson, renderViews } from "./round.js";
import { createViewer } from "./viewer.js";

let renderedImage = null;

export const viewer = createViewer(getVisibleImages, renderDetails, focusTile);
// The user labels from the image itself, so the overlays are off by default.
Object.assign(visibleLayers, { heatmap: false, patches: false });

async function renderDetails(container, image) {
  if (image === renderedImage) return;
  renderedImage = image;
  // A modal dialog makes the rest of the page inert, so the label bar moves into it.
  (image ? getElement("viewer") : document.body).append(getElement("label-bar"));
  queueMicrotask(renderViews);
  renderPredictions(container, image ? [{ path: image.path, stage: "waiting" }] : []);
  if (!image) return;
  const thumbnail = Object.assign(new Image(), { src: `images/${image.id}.jpg`, alt: "" });
  container.prepend(thumbnail);
  const details = await fetchJson(`images/${image.id}`).catch((error) => ({ error: error.message }));
  if (renderedImage !== image) return;
  renderPredictions(container, [{ path: image.path, preview: details.result?.preview, ...details }]);
  if (details.error) container.prepend(thumbnail);
  else container.querySelector(".source").remove();
  if (!details.neighbors?.length) return;
  const neighborSection = cloneTemplate("nearest");
  neighborSection.lastElementChild.append(...details.neighbors.map(createNeighborFigure));
  container.querySelector(".bars").after(neighborSection);
}

function createNeighborFigure({ id, path, labels }) {
  const figure = Object.assign(cloneTemplate("neighbor"), { title: path });
  figure.querySelector("img").src = `images/${id}.jpg`;
  setChildText(figure, "figcaption", labels ? formatLabels(labels) : "");
  return figure;
}
