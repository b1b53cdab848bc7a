// Helpers for a grid of tiles: in-place DOM reconciliation, and arrow-key navigation with a roving tabindex.

// Makes `children` the children of `parent`. Only misordered elements move, so the rest keep their focus and images.
export function reconcileChildren(parent, children) {
  const retained = new Set(children);
  const focused = document.activeElement;
  for (const child of [...parent.children]) if (!retained.has(child)) child.remove();
  let cursor = parent.firstElementChild;
  for (const child of children) {
    if (child === cursor) cursor = cursor.nextElementSibling;
    else parent.insertBefore(child, cursor);
  }
  if (parent.contains(focused)) focused.focus({ preventScroll: true });
}

// Returns a function that must be called after the tiles in `container` change.
export function enableArrowNavigation(container) {
  let tabStop = null;

  function moveTabStop(tile) {
    if (tabStop) tabStop.tabIndex = -1;
    tabStop = tile;
    if (tabStop) tabStop.tabIndex = 0;
  }

  function updateTabStop() {
    if (!container.contains(tabStop)) moveTabStop(container.querySelector(".tile"));
  }

  container.addEventListener("focusin", ({ target }) => {
    if (target.matches(".tile")) moveTabStop(target);
  });
  container.addEventListener("keydown", (event) => {
    const tiles = [...container.querySelectorAll(".tile")];
    const index = tiles.indexOf(event.target);
    const findNextTile = {
      ArrowLeft: () => tiles[index - 1],
      ArrowRight: () => tiles[index + 1],
      ArrowUp: () => findTileInAdjacentRow(event.target, tiles.slice(0, index).reverse()),
      ArrowDown: () => findTileInAdjacentRow(event.target, tiles.slice(index + 1)),
      Home: () => tiles[0],
      End: () => tiles.at(-1),
    }[event.key];
    if (!findNextTile || index < 0 || event.altKey) return;
    event.preventDefault();
    findNextTile()?.focus();
  });
  return updateTabStop;
}

// Returns the candidate horizontally nearest to `tile`, within the first row of `candidates` that is not its own.
function findTileInAdjacentRow(tile, candidates) {
  const origin = tile.getBoundingClientRect();
  let nearest = null;
  for (const candidate of candidates) {
    const { top, left } = candidate.getBoundingClientRect();
    if (Math.abs(top - origin.top) < origin.height / 2) continue;
    if (nearest && Math.abs(top - nearest.top) > origin.height / 2) break;
    const distance = Math.abs(left - origin.left);
    if (!nearest || distance < nearest.distance) nearest = { candidate, top, distance };
  }
  return nearest?.candidate;
}
