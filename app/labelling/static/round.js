// The labelling page's state, and the requests that load images and save their labels.

const POLL_INTERVAL_MS = 1000;
const RETRY_DELAY_MS = 300;
const UNREACHABLE_MESSAGE = "mixserve label cannot be reached. Start it again, and open its new URL.";

export const state = {
  // An image has id, path, labels and predicted_labels.
  images: [],
  selectedImages: new Set(),
  // While labelled images are browsed: the body of POST /labelled, and the number of images that match it.
  query: null,
  matchCount: 0,
  status: null,
  // The ids of the images whose labels are not yet on disk.
  unsavedIds: new Set(),
  pendingUndoCount: 0,
  isFinished: false,
  // The description of the last undo, and the error messages of the last action and the last poll.
  undoMessage: "",
  actionError: "",
  pollError: "",
};
export const views = [];
export const renderViews = () => views.forEach((renderView) => renderView());
export const getClassKey = (status) => JSON.stringify(status.classes.map(({ name }) => name));

// Keyed by image id: the images, selection and query when that image was last labelled. An undo restores them.
const snapshots = new Map();
let queueTail = Promise.resolve();
let queuedTaskCount = 0;

export async function fetchJson(path, body) {
  const options = body && { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(path, options).catch(() => null);
  const content = await response?.json().catch(() => null);
  // FastAPI reports a validation failure as a list of errors.
  const message = content?.detail?.[0]?.msg ?? content?.detail ?? UNREACHABLE_MESSAGE;
  if (!response?.ok || !content) throw new Error(message);
  return content;
}

// Tasks run serially, so that an undo request follows the update that it reverts.
function enqueueTask(task) {
  queuedTaskCount++;
  queueTail = queueTail.then(task).catch(recordActionError).then(finishTask);
  return queueTail;
}

function recordActionError(error) {
  state.actionError = error.message;
}

function finishTask() {
  queuedTaskCount--;
  const needsImages = !state.images.length && !state.isFinished;
  if (!queuedTaskCount && needsImages) setTimeout(refreshImages, state.pollError ? POLL_INTERVAL_MS : 0);
  renderViews();
}

// An unchanged image keeps its object identity, and therefore its tile, focus and selection.
function setImages(images) {
  const getKey = (image) => JSON.stringify([image.id, image.labels, image.predicted_labels]);
  const currentByKey = new Map(state.images.map((image) => [getKey(image), image]));
  const imagesById = new Map(images.map((image) => [image.id, currentByKey.get(getKey(image)) ?? image]));
  state.images = [...imagesById.values()].filter(({ id }) => !state.unsavedIds.has(id));
  state.selectedImages = new Set(state.images.filter((image) => state.selectedImages.has(image)));
}

function setPollError(message) {
  // When an outage ends, clear `actionError` too: it most likely had the same cause.
  if (state.pollError && !message) state.actionError = "";
  state.pollError = message;
}

async function loadImages() {
  const { query } = state;
  const { images, match_count: matchCount, status } = await (query ? fetchJson("labelled", query) : fetchJson("round"));
  if (query !== state.query) return;
  Object.assign(state, { status, matchCount: matchCount ?? 0, isFinished: images?.length === 0 });
  setPollError("");
  setImages(images ?? []);
  if (!images) await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
}

const refreshImages = () => enqueueTask(() => loadImages().catch((error) => setPollError(error.message)));

// A null `query` selects the images to label. Unless `keepImages` is true, the current images are removed immediately.
export function setQuery(query, keepImages = false) {
  Object.assign(state, { query, isFinished: false });
  if (!keepImages) setImages([]);
  renderViews();
  refreshImages();
}

// `getLabels(image)` returns a list of classes, [] for no class, or null to skip the image.
export function saveLabels(images, getLabels) {
  if (!images.length) return;
  const updates = images.map((image) => ({ id: image.id, expected_labels: image.labels, labels: getLabels(image) }));
  const snapshot = { images: state.images, selectedImages: new Set(state.selectedImages), query: state.query };
  for (const { id } of images) {
    snapshots.set(id, snapshot);
    state.unsavedIds.add(id);
  }
  // Optimistic update: the tiles are removed immediately, and restored if the request fails.
  setImages(state.images);
  Object.assign(state, { actionError: "", undoMessage: "" });
  renderViews();
  enqueueTask(async () => {
    const { conflict_count: conflictCount, status, error } = await fetchJson("labels", updates).catch((error) => ({ error }));
    for (const { id } of images) state.unsavedIds.delete(id);
    if (error) {
      restoreImages(images);
      throw new Error(`Not saved: ${error.message}`);
    }
    state.status = status;
    if (conflictCount) {
      state.actionError = `${conflictCount} of those had been labelled in another tab or in the table, and kept those labels.`;
    }
    if (state.query) await loadImages();
  });
}

// Reinserts `images` in the groups and at the indices that they had in their snapshot.
function restoreImages(images) {
  const snapshotImages = snapshots.get(images[0]?.id)?.images ?? [];
  const restoredImages = images.map((image) => ({
    ...image,
    ...snapshotImages.find(({ id }) => id === image.id),
    labels: image.labels,
  }));
  const indicesById = new Map(snapshotImages.map(({ id }, index) => [id, index]));
  const getIndex = ({ id }) => indicesById.get(id) ?? snapshotImages.length;
  setImages([...state.images, ...restoredImages].sort((a, b) => getIndex(a) - getIndex(b)));
}

// Resolves to the first image that was restored to the page, or undefined.
export async function undoLastStep() {
  let restoredImage;
  state.pendingUndoCount++;
  await enqueueTask(async () => {
    const { description, images, status } = await fetchJson("undo", {}).finally(() => state.pendingUndoCount--);
    const haveClassesChanged = getClassKey(status) !== getClassKey(state.status);
    const snapshot = snapshots.get(images[0]?.id);
    Object.assign(state, { status, actionError: "", isFinished: false });
    state.undoMessage = description ? `Undone: ${description}` : "There is nothing to undo.";
    if (haveClassesChanged) return resetImages();
    // Return to the view in which the step was made.
    if (snapshot && snapshot.query !== state.query) Object.assign(state, { query: snapshot.query, images: [] });
    restoreImages(images);
    const selectedIds = new Set([...(snapshot?.selectedImages ?? [])].map(({ id }) => id));
    state.selectedImages = new Set(state.images.filter(({ id }) => selectedIds.has(id)));
    restoredImage = state.images.find((image) => images.some(({ id }) => id === image.id));
  });
  return restoredImage;
}

// Predictions and queries contain class names, so a change to the classes invalidates them.
function resetImages() {
  Object.assign(state, { query: null, isFinished: false });
  setImages([]);
  snapshots.clear();
}

export function editClasses(path, body) {
  return enqueueTask(async () => {
    const { status } = await fetchJson(path, body);
    Object.assign(state, { status, actionError: "", undoMessage: "" });
    resetImages();
  });
}

export async function pollStatus() {
  const initialQueueTail = queueTail;
  try {
    const status = queuedTaskCount ? null : await fetchJson("status");
    if (status && initialQueueTail === queueTail) {
      // The revision differs on the first poll, and after another tab or a spreadsheet changes the labels.
      if (status.revision !== state.status?.revision) refreshImages();
      state.status = status;
      setPollError("");
    }
  } catch (error) {
    setPollError(error.message);
  }
  renderViews();
  setTimeout(pollStatus, POLL_INTERVAL_MS);
}
