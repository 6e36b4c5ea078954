// What the mouse, touches and keys do, and the first drawing.

const canvas = byId("canvas");
const search = byId("search");

function select(box) {
  marks.selected = box;
  showDetails(box);
  showResults();
  drawMarks();
}

function visit(box) {
  select(box);
  reveal(box);
}

function toggle(group) {
  redrawAround(group, () => (group.open = !group.open));
  select(group);
}

function unfold(isWanted) {
  const groups = boxes.filter((box) => isModule(box) && isWanted(box));
  const anchor = boxesAt(stage.clientWidth / 2, stage.clientHeight / 3).at(-1) ?? root;
  redrawAround(anchor, () => groups.forEach((box) => (box.open = true)));
}

byId("unfold-all").onclick = () => unfold(() => true);
byId("unfold-level").onclick = () => unfold(isShown);
byId("fold-all").onclick = () => start(0);
byId("zoom-in").onclick = () => zoom(1.3);
byId("zoom-out").onclick = () => zoom(1 / 1.3);
byId("fit").onclick = fit;

search.oninput = () => {
  marks.found = findBoxes(search.value);
  select(null);
};

function stepThroughResults(step) {
  const { found, selected } = marks;
  const position = found.indexOf(selected);
  if (found.length) visit(found.at((position < 0 ? Math.min(step, 0) : position + step) % found.length));
}

const SEARCH_KEYS = {
  Enter: (event) => stepThroughResults(event.shiftKey ? -1 : 1),
  ArrowDown: () => stepThroughResults(1),
  ArrowUp: () => stepThroughResults(-1),
  Escape: clear,
};
const KEYS = {
  "/": () => search.select(),
  "+": () => zoom(1.3),
  "=": () => zoom(1.3),
  "-": () => zoom(1 / 1.3),
  0: fit,
  Escape: clear,
  Home: showStart,
  End: () => scrollToPart(1),
  ArrowUp: () => moveView(view.x, view.y + 80),
  ArrowDown: () => moveView(view.x, view.y - 80),
  ArrowLeft: () => moveView(view.x + 80, view.y),
  ArrowRight: () => moveView(view.x - 80, view.y),
  PageUp: () => moveView(view.x, view.y + stage.clientHeight * 0.9),
  PageDown: () => moveView(view.x, view.y - stage.clientHeight * 0.9),
};

function clear() {
  search.value = "";
  search.blur();
  search.oninput();
}

document.onkeydown = (event) => {
  const isPlain = !(event.ctrlKey || event.metaKey || event.altKey);
  const action = isPlain ? (event.target === search ? SEARCH_KEYS : KEYS)[event.key] : event.key === "f" && KEYS["/"];
  if (!action) return;
  event.preventDefault();
  action(event);
};

canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const [dx, dy] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode ? 30 : 1));
  const { left, top } = stage.getBoundingClientRect();
  if (event.ctrlKey || event.metaKey) zoom(Math.exp(-clamp(dy, -25, 25) / 100), event.clientX - left, event.clientY - top);
  else if (event.shiftKey) moveView(view.x - (dx || dy), view.y);
  else moveView(view.x - dx, view.y - dy);
}, { passive: false });

/** Calls `move` until the pointer is released. */
function follow(down, move) {
  const listener = (event) => event.pointerId === down.pointerId && move(event);
  addEventListener("pointermove", listener);
  for (const end of ["pointerup", "pointercancel"]) {
    addEventListener(end, () => removeEventListener("pointermove", listener), { once: true });
  }
}

let wasDragged = false;
canvas.onpointerdown = (down) => {
  const { x, y } = view;
  wasDragged = false;
  if (down.button === 2) return;
  follow(down, (event) => {
    const [dx, dy] = [event.clientX - down.clientX, event.clientY - down.clientY];
    wasDragged ||= Math.hypot(dx, dy) > 4;
    if (wasDragged) moveView(x + dx, y + dy);
  });
};

canvas.onclick = (event) => {
  // The second click of a double click would undo the first.
  if (wasDragged || event.detail > 1) return;
  const box = boxes[event.target.closest("[data-box]")?.dataset.box] ?? null;
  if (box && isGroup(box)) toggle(box);
  else select(box);
};

function scrollToPart(part) {
  moveView(view.x, clamp(part, 0, 1) * (stage.clientHeight - root.tall * view.scale));
}

byId("scroll").onpointerdown = (down) => {
  const move = (event) => scrollToPart((event.clientY - stage.getBoundingClientRect().top) / stage.clientHeight);
  down.preventDefault();
  move(down);
  follow(down, move);
};

onresize = () => moveView(view.x, view.y);

function start(level) {
  unfoldTo(level);
  draw();
  showStart();
}

const nodeCount = boxes.filter((box) => box.target && !isGroup(box)).length;
byId("summary").textContent = `${nodeCount.toLocaleString("en")} ${nodeCount === 1 ? "node" : "nodes"}`;
start(firstDepth ?? easyLevel());
