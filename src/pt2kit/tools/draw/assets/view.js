// Which part of the drawing is on screen: `x` and `y` are where its origin lies, in pixels.

const view = { x: 0, y: 0, scale: 1 };
const stage = byId("stage");
const clamp = (number, low, high) => Math.max(low, Math.min(high, number));
const fitScale = () => Math.min(stage.clientWidth / (root.left + root.right), stage.clientHeight / root.tall, 1);

/** Some of the drawing always stays in sight. */
function moveView(x, y) {
  const [width, height] = [(root.left + root.right) * view.scale, root.tall * view.scale];
  view.x = clamp(x, 80 - width, stage.clientWidth - 80);
  view.y = clamp(y, 80 - height, stage.clientHeight - 80);
  const world = byId("world");
  world.setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
  world.classList.toggle("far", view.scale < 0.4);
  world.classList.toggle("farther", view.scale < 0.18);
  const part = Math.max(stage.clientHeight / height, 0.03);
  byId("scroll").hidden = part >= 1;
  byId("thumb").style.height = `${100 * part}%`;
  byId("thumb").style.top = `${100 * (1 - part) * clamp(view.y / (stage.clientHeight - height), 0, 1)}%`;
  showPlace();
}

function zoom(factor, x = stage.clientWidth / 2, y = stage.clientHeight / 2) {
  const ratio = clamp(view.scale * factor, Math.min(fitScale(), 0.2), 3) / view.scale;
  view.scale *= ratio;
  moveView(x - (x - view.x) * ratio, y - (y - view.y) * ratio);
}

function fit() {
  view.scale = fitScale();
  moveView((stage.clientWidth - (root.left + root.right) * view.scale) / 2, 0);
}

/** The whole drawing if that can be read, or else its top. */
function showStart() {
  if (fitScale() >= 0.7) return fit();
  view.scale = clamp(stage.clientWidth / (root.left + root.right), 0.75, 1);
  const spare = stage.clientWidth - (root.left + root.right) * view.scale;
  moveView(spare >= 0 ? spare / 2 : clamp(stage.clientWidth / 2 - root.x * view.scale, spare, 0), 0);
}

/** Changes what is folded, with `box` staying where it is on screen. */
function redrawAround(box, change) {
  const [x, y] = [view.x + box.x * view.scale, view.y + box.y * view.scale];
  change();
  draw();
  moveView(x - box.x * view.scale, clamp(y, 50, stage.clientHeight - 80) - box.y * view.scale);
}

function reveal(box) {
  if (!isShown(box)) {
    for (const group of ancestors(box)) group.open = true;
    draw();
  }
  view.scale = Math.max(view.scale, 0.8);
  moveView(stage.clientWidth / 2 - box.x * view.scale, stage.clientHeight * 0.35 - box.y * view.scale);
}

/** The boxes at a point of the screen, outermost first. Along a row, the nearest counts. */
function boxesAt(screenX, screenY) {
  const [x, y] = [(screenX - view.x) / view.scale, (screenY - view.y) / view.scale];
  const path = [];
  for (let box = root; box?.open; ) {
    const row = box.children.filter((child) => child.y - ROW_GAP <= y && y <= child.y + child.tall);
    [box] = row.sort((a, b) => Math.abs(a.x - x) - Math.abs(b.x - x));
    if (box) path.push(box);
  }
  return path;
}

/** Names the modules whose headings have scrolled away, so that they can still be folded. */
function showPlace() {
  const groups = boxesAt(stage.clientWidth / 2, 50).filter((box) => box.open && view.y + box.y * view.scale < 0);
  const key = groups.map((box) => box.number).join();
  const place = byId("place");
  if (place.dataset.key === key) return;
  place.dataset.key = key;
  place.hidden = !groups.length;
  const links = groups.map((box) => link(box.title, () => toggle(box), "Fold this module"));
  place.replaceChildren(...links.flatMap((item) => [" › ", item]).slice(1));
}
