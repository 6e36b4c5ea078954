// What the buttons and keys do, and the first drawing. page.html lists the keys.

const search = byId("search");

function goToOverview() {
  go(() => {
    mark(root);
    showOverview();
  });
}

function foldAll() {
  go(() => {
    unfoldTo(0);
    draw();
    showStart();
  });
}

function unfold(isWanted) {
  const wanted = groups.filter((group) => group.kind !== "checks" && !group.open && isWanted(group));
  const isInSight = marks.selected !== root && !wayTo(marks.selected).some(Boolean);
  const anchor = isInSight ? marks.selected : boxAt(stage.clientWidth / 2, stage.clientHeight / 3);
  const distance = (group) => Math.hypot(...wayTo(group));
  const [nearest] = wanted.filter(isShown).sort((a, b) => distance(a) - distance(b));
  go(() => {
    redrawAround(anchor, () => wanted.forEach((group) => (group.open = true)));
    if (wanted.includes(anchor)) bringIntoView(anchor);
    else if (nearest && !isInSight && wanted.every(distance)) bringIntoView(nearest);
  });
}

/** The selected group, or the one around the selected node. */
function toggleSelected() {
  const group = isGroup(marks.selected) ? marks.selected : marks.selected.parent;
  if (group && group !== root) toggle(group);
}

function stepThroughBoxes(step) {
  const next = shown[shown.indexOf(marks.selected) + step];
  if (next) visit(next, false);
}

function clear() {
  const wasSearching = search.value || document.activeElement === search;
  search.value = "";
  changeSearch();
  canvas.focus();
  if (!wasSearching) select(root);
}

// A button that kept the focus would take Enter and Space from the selection.
document.querySelector("body > header").onmousedown = (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  canvas.focus();
};
byId("overview").onclick = goToOverview;
byId("unfold-all").onclick = () => unfold(() => true);
byId("unfold-level").onclick = () => unfold(isShown);
byId("fold-all").onclick = foldAll;
byId("zoom-in").onclick = () => zoom(1.3);
byId("zoom-out").onclick = () => zoom(1 / 1.3);
byId("show-keys").onclick = () => byId("keys").showModal();
byId("keys").onclick = () => byId("keys").close();
byId("earlier").onclick = () => turnPage(-1);
byId("later").onclick = () => turnPage(1);
search.oninput = changeSearch;

const SEARCH_KEYS = {
  Enter: (event) => stepThroughHits(event.shiftKey ? -1 : 1),
  ArrowDown: () => stepThroughHits(1),
  ArrowUp: () => stepThroughHits(-1),
  Escape: clear,
};
const RESULT_KEYS = { ArrowDown: SEARCH_KEYS.ArrowDown, ArrowUp: SEARCH_KEYS.ArrowUp };
const KEYS = {
  "/": () => search.select(),
  "?": () => byId("keys").showModal(),
  "+": () => zoom(1.3),
  "=": () => zoom(1.3),
  "-": () => zoom(1 / 1.3),
  0: goToOverview,
  f: toggleSelected,
  j: () => stepThroughBoxes(1),
  k: () => stepThroughBoxes(-1),
  u: () => visit(marks.selected.parent ?? root),
  Escape: clear,
};
/** In the panel these keep their usual meaning. */
const VIEW_KEYS = {
  Home: () => scrollToPart(0),
  End: () => scrollToPart(1),
  ArrowUp: () => pan(0, 80),
  ArrowDown: () => pan(0, -80),
  ArrowLeft: () => pan(80, 0),
  ArrowRight: () => pan(-80, 0),
  PageUp: () => pan(0, stage.clientHeight * 0.9),
  PageDown: () => pan(0, -stage.clientHeight * 0.9),
};
/** On a button these press it. */
const PRESS_KEYS = { Enter: toggleSelected, " ": toggleSelected };

function actionOf({ key, target, ctrlKey, metaKey, altKey }) {
  if (byId("keys").open) return null;
  if (ctrlKey || metaKey || altKey) return key === "f" && !altKey && KEYS["/"];
  if (target === search) return SEARCH_KEYS[key];
  if (byId("found").contains(target) && RESULT_KEYS[key]) return RESULT_KEYS[key];
  return KEYS[key] ?? (!byId("panel").contains(target) && VIEW_KEYS[key] || !target.closest("button") && PRESS_KEYS[key]);
}

document.onkeydown = (event) => {
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault();
  action(event);
};

onpopstate = restore;
onpagehide = () => record(false);
onresize = () => pan(0, 0);

byId("summary").textContent = `${count(root.nodes)} ${root.nodes === 1 ? "node" : "nodes"}`;
if (comparison) byId("summary").replaceChildren(verdict("span"));
restore();
