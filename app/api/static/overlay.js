// Renders an image, with the patch grid and the heat map over the model's crop box.
// A box is [left, top, right, bottom] in image pixels.

const POSITIVE_RGB = [255, 80, 0];
const NEGATIVE_RGB = [0, 110, 255];
const MAX_ALPHA = 150;
const CROP_CAPTION = " The dimmed margin is cropped from the model's input.";
// The user's setting persists across images.
export const visibleLayers = { heatmap: true, patches: true };

export function renderOverlay(figure, { result, model, preview }) {
  const { image, heatmap, patch_shapes: shapes } = result;
  const imageBox = [0, 0, image.width, image.height];
  const cropBox = heatmap?.box ?? estimateCropBox(image, model.preprocessing);
  // With padding, `cropBox` extends beyond the image, so the frame is the union of both boxes.
  const frameBox = imageBox.map((edge, index) => (index < 2 ? Math.min : Math.max)(edge, cropBox[index]));
  figure.style.setProperty("--ratio", (frameBox[2] - frameBox[0]) / (frameBox[3] - frameBox[1]));
  figure.querySelector(".preview").src = preview;
  positionElement(figure.querySelector(".preview"), imageBox, frameBox);
  positionElement(figure.querySelector(".crop-box"), cropBox, frameBox);

  if (shapes) {
    const [rowCount, columnCount] = shapes.projected.slice(-2);
    figure.querySelector(".patches").style.backgroundSize = `${100 / columnCount}% ${100 / rowCount}%`;
  }
  if (heatmap) renderHeatmap(figure.querySelector(".heatmap"), heatmap);
  bindLayerToggle(figure, "heatmap", Boolean(heatmap));
  bindLayerToggle(figure, "patches", Boolean(shapes));
  const renderCaption = () => {
    const isHeatmapHidden = heatmap && figure.querySelector(".heatmap").hidden;
    const legend = isHeatmapHidden ? "" : getLegend(heatmap, result.predictions[0].label);
    figure.querySelector("figcaption p").textContent = legend + (isCropped(cropBox, imageBox) ? CROP_CAPTION : "");
  };
  renderCaption();
  figure.addEventListener("change", renderCaption);
  figure.querySelector(".image-stack").addEventListener("click", (event) => toggleZoom(figure, event));
  figure.hidden = false;
}

// Centers the enlarged view on the clicked point.
function toggleZoom(figure, { currentTarget: imageStack, clientX, clientY }) {
  const { left, top, width, height } = imageStack.getBoundingClientRect();
  const frame = imageStack.parentElement;
  figure.querySelector("[name=enlarge]").click();
  frame.scrollLeft = ((clientX - left) / width) * imageStack.offsetWidth - frame.clientWidth / 2;
  frame.scrollTop = ((clientY - top) / height) * imageStack.offsetHeight - frame.clientHeight / 2;
  frame.scrollIntoView({ block: "nearest" });
}

const isCropped = (cropBox, imageBox) =>
  cropBox[0] > 1 || cropBox[1] > 1 || cropBox[2] < imageBox[2] - 1 || cropBox[3] < imageBox[3] - 1;

function getLegend(heatmap, label) {
  if (!heatmap) return "This model has no heat map.";
  if (heatmap.contrast) return `Orange favours “${label}” over the other classes most, blue least.`;
  if (heatmap.exact) return `Orange raises the score of “${label}” most, blue least.`;
  return `Orange looks most like “${label}”, blue least. This map only ranks the regions; it does not sum to the score.`;
}

function positionElement(element, [left, top, right, bottom], frameBox) {
  const toWidthPercent = (length) => `${(100 * length) / (frameBox[2] - frameBox[0])}%`;
  const toHeightPercent = (length) => `${(100 * length) / (frameBox[3] - frameBox[1])}%`;
  Object.assign(element.style, {
    left: toWidthPercent(left - frameBox[0]),
    top: toHeightPercent(top - frameBox[1]),
    width: toWidthPercent(right - left),
    height: toHeightPercent(bottom - top),
  });
}

function bindLayerToggle(figure, layerName, isAvailable) {
  const checkbox = figure.querySelector(`[name=${layerName}]`);
  const updateVisibility = () => {
    visibleLayers[layerName] = checkbox.checked;
    figure.querySelector(`.${layerName}`).hidden = !(isAvailable && checkbox.checked);
  };
  checkbox.parentElement.hidden = !isAvailable;
  checkbox.checked = visibleLayers[layerName];
  checkbox.addEventListener("change", updateVisibility);
  updateVisibility();
}

function renderHeatmap(canvas, heatmap) {
  const rows = heatmap.contrast ?? heatmap.values;
  // The bias shifts every cell equally, so only deviations from the mean localize the evidence.
  const mean = rows.flat().reduce((sum, value) => sum + value) / rows.flat().length;
  const deviations = rows.flat().map((value) => value - mean);
  const maxMagnitude = Math.max(...deviations.map(Math.abs)) || 1;
  const pixels = deviations.flatMap((deviation) => [
    ...(deviation > 0 ? POSITIVE_RGB : NEGATIVE_RGB),
    (MAX_ALPHA * Math.abs(deviation)) / maxMagnitude,
  ]);
  canvas.width = rows[0].length;
  canvas.height = rows.length;
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels), canvas.width), 0, 0);
}

// Approximates the center crop for the patch grid, where there is no `heatmap.box` with the exact one.
function estimateCropBox({ width, height }, { size, crop_mode: cropMode, crop_pct: cropFraction }) {
  const [inputHeight, inputWidth = inputHeight] = [size].flat();
  const scale = (cropMode === "border" ? Math.max : Math.min)(width / inputWidth, height / inputHeight);
  const sides = cropMode === "squash" ? [width, height] : [inputWidth * scale, inputHeight * scale];
  const [cropWidth, cropHeight] = sides.map((side) => side * cropFraction);
  return [(width - cropWidth) / 2, (height - cropHeight) / 2, (width + cropWidth) / 2, (height + cropHeight) / 2];
}
