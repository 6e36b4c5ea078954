// The scene of boxes.py, indexed. Its text only ever reaches the page as text nodes.

const byId = (id) => document.getElementById(id);
const clamp = (number, low, high) => Math.max(low, Math.min(high, number));
const { scene, depth: firstDepth, comparison, profile } = JSON.parse(byId("data").textContent);
const root = scene.root;
const boxes = [];
const LISTS = ["lines", "captions", "inputs", "outputs", "args", "results", "children", "wires", "ranges", "details", "changed", "roles"];

for (const value of scene.values) value.users = [];
register(root, null);

function register(box, parent) {
  for (const key of LISTS) box[key] ??= [];
  for (const key of ["axis", "row", "column", "nodes"]) box[key] ??= 0;
  Object.assign(box, { parent, number: boxes.length, level: parent ? parent.level + 1 : 0 });
  box.program = box.facts ? box : parent?.program;
  boxes.push(box);
  const taken = box.args.flatMap(([, term]) => term).filter((token) => typeof token === "number");
  box.taken = [...new Set(taken)].map((number) => scene.values[number]);
  for (const value of box.taken) value.users.push(box);
  for (const number of box.results) scene.values[number].source = box;
  for (const child of box.children) register(child, box);
}

const isGroup = (box) => box.children.length > 0;
const ancestors = (box) => (box.parent ? [...ancestors(box.parent), box.parent] : []);
const isShown = (box) => !box.parent || (box.parent.open && isShown(box.parent));
const leavesOf = (box) => (isGroup(box) ? box.children.flatMap(leavesOf) : [box]);
const holdsLayers = (box) => box.kind === "layers" || box.children.some(holdsLayers);
const nameOf = (box) => box.name || (isGroup(box) && box.module) || box.title;
/** The module of a node, or else its subgraph. */
const placeOf = (box) => box.module ?? ancestors(box).findLast((group) => group.cls === "subgraph")?.title;
/** The program around a box, if there are several. */
const programName = (box) => (root.facts ? "" : (box.parent?.program?.name ?? ""));
/** What can be folded. */
const groups = boxes.slice(1).filter(isGroup);
root.open = isGroup(root);

function unfoldTo(level) {
  for (const group of groups) group.open = group.kind !== "checks" && group.level <= level;
}
