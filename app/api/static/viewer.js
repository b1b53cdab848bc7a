// The modal dialog that shows one image, and steps through the page's visible images.

import { addListener, formatNumber, getElement, setText } from "./dom.js";

const HISTORY_STATE = "viewer";

// `getImages()` returns the visible images. `renderImage(container, image)` fills the container, or empties it if
// `image` is null. `focusImage(image)` is called with the last image shown when the dialog closes.
export function createViewer(getImages, renderImage, focusImage) {
  const dialog = getElement("viewer");
  let currentImage = null;
  let currentIndex = 0;

  function renderDialog() {
    if (!dialog.open) return;
    const images = getImages();
    if (!images.length) return dialog.close();
    // If the current image was removed from the page, show the one that now has its index.
    currentIndex = images.includes(currentImage) ? images.indexOf(currentImage) : Math.min(currentIndex, images.length - 1);
    currentImage = images[currentIndex];
    renderImage(getElement("viewer-content"), currentImage);
    setText(getElement("position"), `${formatNumber(currentIndex + 1)} of ${formatNumber(images.length)}`);
  }

  function openImage(image) {
    currentImage = image;
    // Push a history entry, so that Back closes the dialog and does not leave the page.
    if (!dialog.open) history.pushState(HISTORY_STATE, "");
    dialog.showModal();
    renderDialog();
  }

  function showAdjacentImage(offset) {
    const images = getImages();
    currentImage = images.at((currentIndex + offset) % images.length);
    renderDialog();
  }

  addListener("previous", "click", () => showAdjacentImage(-1));
  addListener("next", "click", () => showAdjacentImage(1));
  addListener("close", "click", () => dialog.close());
  // The dialog is the target only of a click on its backdrop, because its children cover the rest.
  dialog.addEventListener("click", ({ target }) => {
    if (target === dialog) dialog.close();
  });
  dialog.addEventListener("close", () => {
    if (dialog.open) return;
    if (history.state === HISTORY_STATE) history.back();
    renderImage(getElement("viewer-content"), null);
    focusImage(currentImage);
  });
  addEventListener("popstate", () => {
    if (history.state !== HISTORY_STATE) dialog.close();
  });
  // Listen on the window, because changing the image may remove the focused checkbox.
  addEventListener("keydown", ({ key, altKey, target }) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (dialog.open && offset && !altKey && target.type !== "search") showAdjacentImage(offset);
  });
  // Automatic scroll restoration after history.back() would scroll away from the newly focused image.
  history.scrollRestoration = "manual";
  history.replaceState(null, "");
  return { openImage, renderDialog, getCurrentImage: () => (dialog.open ? currentImage : null) };
}
