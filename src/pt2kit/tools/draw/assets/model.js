// The scene of boxes.py, indexed. Its text only ever reaches the page as text nodes.

const byId = (id) => document.getElementById(id);
const { scene, depth: firstDepth } = JSON.parse(byId("data").textContent);
const root = scene.root;
const boxes = [];
const LISTS = ["lines", "captions", "inputs", "outputs", "args", "results", "children", "wires"];

for (const value of scene.values) value.users = [];
register(root, null);

function register(box, parent) {
  for (const key of LISTS) box[key] ??= [];
  for (const key of ["axis", "row", "column"]) box[key] ??= 0;
  Object.assign(box, { parent, number: boxes.length, level: parent ? parent.level + 1 : 0 });
  boxes.push(box);
  const taken = box.args.flatMap(([, term]) => term).filter((token) => typeof token === "number");
  box.taken = [...new Set(taken)].map((number) => scene.values[number]);
  for (const value of box.taken) value.users.push(box);
  for (const number of box.results) scene.values[number].source = box;
  box.wireOf = new Map(box.wires.map((wire) => [wire.value, wire]));
  for (const child of box.children) register(child, box);
}

const isGroup = (box) => box.children.length > 0;
const isModule = (box) => box.kind === "group";
const ancestors = (box) => (box.parent ? [...ancestors(box.parent), box.parent] : []);
const isShown = (box) => ancestors(box).every((group) => group.open);
const leavesOf = (box) => (isGroup(box) ? box.children.flatMap(leavesOf) : [box]);

function unfoldTo(level) {
  for (const box of boxes) box.open = isModule(box) && box.level <= level;
}

/** The deepest level at which the picture is still easy to take in. */
function easyLevel() {
  const shownAt = (level) => boxes.filter((b) => b.level <= level + 1 && b.parent?.kind !== "checks").length;
  let level = 0;
  while (shownAt(level + 1) > shownAt(level) && (shownAt(level + 1) <= 70 || shownAt(level) < 10)) level++;
  return level;
}

/** The boxes that have every word. Those that bear a word as their name come first. */
function findBoxes(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return [];
  const found = boxes.slice(1).filter((box) => {
    const weights = box.taken.filter((value) => value.is_weight).map((value) => value.name);
    const results = box.results.flatMap((n) => [scene.values[n].name, scene.values[n].type]);
    box.text ??= [box.title, box.name, box.target, box.module, ...weights, ...results].join(" ").toLowerCase();
    return words.every((word) => box.text.includes(word));
  });
  const names = (box) => (isGroup(box) ? [box.module, box.title] : [box.name]);
  const isNamed = (box) => names(box).some((name) => name?.toLowerCase() === words.join(" "));
  return [...found.filter(isNamed), ...found.filter((box) => !isNamed(box))];
}
