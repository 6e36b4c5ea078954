// What is unfolded when the page opens: the way to the stacks of layers, as far as that fits.

/** The smallest scales at which the model is worth showing with its parts, and with all its nodes. */
const [READABLE, COMFORTABLE] = [0.7, 0.9];
/** A box that is nearly the whole model, and names no layers, says nothing. It is unfolded at more cost. */
const LEGIBLE = 0.6;
const MOST_NODES = 40;

function showOverview() {
  if (firstDepth === null) unfoldToFit();
  else unfoldTo(firstDepth);
  draw();
  showStart();
}

function unfoldToFit() {
  unfoldTo(0);
  if (root.nodes <= MOST_NODES && tryUnfolding(groups.filter((group) => group.kind !== "checks"), COMFORTABLE)) return;
  // A level at a time, so that like modules are never shown unlike.
  for (let level = root.children; level.length; level = level.flatMap((group) => group.children)) {
    level = level.filter((box) => isGroup(box) && isWorthUnfolding(box));
    if (tryUnfolding(level, READABLE)) continue;
    level = level.filter((group) => isWrapper(group) && !holdsLayers(group));
    if (!tryUnfolding(level, LEGIBLE)) return;
  }
}

function tryUnfolding(wanted, smallestScale) {
  for (const group of wanted) group.open = true;
  measure(root);
  const fits = fitScale() >= smallestScale;
  for (const group of wanted) group.open = fits;
  return fits;
}

const isWrapper = (group) => group.kind === "group" && group.nodes >= 0.8 * group.program.nodes;

function isWorthUnfolding(group) {
  if (group.kind !== "layers") return isWrapper(group) || holdsLayers(group);
  // Stages that change the shape are not one layer over again.
  return new Set(group.children.filter(isGroup).map((layer) => layer.captions.at(-1))).size > 1;
}
