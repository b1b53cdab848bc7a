// Converts dropped, picked or pasted files to { files, skippedCount }. `files` holds { file, path }, sorted by path.

import { getElement } from "./dom.js";

const IMAGE_SUFFIXES = getElement("files").accept.split(",").slice(1);
// Hidden files, and the metadata files of file managers and archivers.
const IGNORED_NAMES = /^(\..*|thumbs\.db|desktop\.ini|__macosx|@eadir)$/i;
const comparePaths = new Intl.Collator("en", { numeric: true }).compare;

export function collectListedFiles(fileList) {
  return filterImageFiles([...fileList].map((file) => ({ file, path: file.webkitRelativePath || file.name })));
}

export async function collectDroppedFiles({ items }) {
  // The browser clears `items` when the event handler returns, so every item is opened before the first await.
  const pendingFiles = [...items].filter(({ kind }) => kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry();
    if (entry?.isDirectory) return walkEntry(entry);
    const file = item.getAsFile();
    return file ? { file, path: file.name } : [];
  });
  return filterImageFiles((await Promise.all(pendingFiles)).flat());
}

async function walkEntry(entry) {
  const path = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return [{ file: await new Promise(entry.file.bind(entry)), path }];
    const reader = entry.createReader();
    const fileLists = [];
    // readEntries returns about 100 entries per call, and then an empty array.
    while (true) {
      const entries = await new Promise(reader.readEntries.bind(reader));
      if (!entries.length) return fileLists.flat();
      const includedEntries = entries.filter(({ name }) => !IGNORED_NAMES.test(name));
      fileLists.push(...(await Promise.all(includedEntries.map(walkEntry))));
    }
  } catch (error) {
    // Return a placeholder whose read fails, so that `path` appears in the list of failures.
    return [{ file: { size: 1, arrayBuffer: () => Promise.reject(error) }, path, isUnreadable: true }];
  }
}

// A file that is not inside a directory is kept whatever its suffix, so that the service reports any error in it.
function filterImageFiles(candidates) {
  const included = candidates.filter(({ path }) => !path.split("/").slice(1).some((name) => IGNORED_NAMES.test(name)));
  const files = included.filter(
    ({ file, path, isUnreadable }) =>
      isUnreadable || path === file.name || IMAGE_SUFFIXES.some((suffix) => path.toLowerCase().endsWith(suffix)),
  );
  files.sort((a, b) => comparePaths(a.path, b.path));
  return { files, skippedCount: included.length - files.length };
}
