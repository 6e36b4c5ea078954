// Which part of the drawing is on screen: `x` and `y` are where its origin lies, in pixels.

const view = { x: 0, y: 0, scale: 1 };
const stage = byId("stage");
const MARGIN = 24;
/** How much of a tall group must be on screen, from its top. */
const GLIMPSE = 160;
const fitScale = () => Math.min(stage.clientWidth / (root.left + root.right), stage.clientHeight / root.tall, 1);
const scaleForWidth = (box) => stage.clientWidth / (box.left + box.right + MARGIN);

/** A drawing that fits stays wholly on screen, and one that does not leaves no side empty. */
function moveView(x, y) {
  const [width, height] = [(root.left + root.right) * view.scale, root.tall * view.scale];
  const kept = (offset, spare) => (spare > -1 ? clamp(offset, 0, spare) : clamp(offset, spare - MARGIN, MARGIN));
  view.x = kept(x, stage.clientWidth - width);
  view.y = kept(y, stage.clientHeight - height);
  const world = byId("world");
  world.setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
  world.classList.toggle("far", view.scale < 0.4);
  world.classList.toggle("farther", view.scale < 0.18);
  const part = Math.max(stage.clientHeight / height, 0.03);
  byId("scroll").hidden = part > 0.999;
  byId("thumb").style.height = `${100 * part}%`;
  byId("thumb").style.top = `${100 * (1 - part) * clamp(view.y / (stage.clientHeight - height), 0, 1)}%`;
}

const pan = (dx, dy) => moveView(view.x + dx, view.y + dy);

function scrollToPart(part) {
  moveView(view.x, clamp(part, 0, 1) * (stage.clientHeight - root.tall * view.scale));
}

function zoom(factor, x = stage.clientWidth / 2, y = stage.clientHeight / 2) {
  const ratio = clamp(view.scale * factor, Math.min(fitScale(), 0.2), 3) / view.scale;
  view.scale *= ratio;
  moveView(x - (x - view.x) * ratio, y - (y - view.y) * ratio);
}

/** The whole drawing if that can be read, or else its top. */
function showStart() {
  const width = root.left + root.right;
  view.scale = fitScale() >= LEGIBLE ? fitScale() : clamp(stage.clientWidth / width, READABLE, 1);
  const spare = stage.clientWidth - width * view.scale;
  const x = spare > -1 ? spare / 2 : stage.clientWidth / 2 - root.x * view.scale;
  moveView(x, Math.max(0, (stage.clientHeight - root.tall * view.scale) / 2));
}

/** Changes what is folded, with `box` staying as near as it can to where it is on screen. */
function redrawAround(box, change) {
  const [x, y] = [box.x, box.y];
  change();
  draw();
  pan((x - box.x) * view.scale, (y - box.y) * view.scale);
}

/** The shortest move that puts `box` on screen. Of a box too wide for that, the axis counts. */
function wayTo(box, height = GLIMPSE) {
  const isWide = (box.left + box.right) * view.scale > stage.clientWidth;
  const [left, right] = isWide ? [GLIMPSE / 2, GLIMPSE / 2] : [box.left, box.right];
  const way = (offset, from, to, room) =>
    Math.max(-offset - from * view.scale, Math.min(0, room - offset - to * view.scale));
  return [
    way(view.x, box.x - left, box.x + right, stage.clientWidth),
    way(view.y, box.y - HALF, box.y + Math.min(box.tall, height), stage.clientHeight),
  ];
}

/** All of `box`, on a smaller scale if that can still be read, or else as much as fits from its top. */
function bringIntoView(box) {
  const fitting = Math.min(scaleForWidth(box), stage.clientHeight / (box.tall + MARGIN));
  if (READABLE <= fitting && fitting < view.scale) zoom(fitting / view.scale);
  pan(...wayTo(box, box.tall + HALF));
}

/** Unfolds the way to `box`, and moves to it unless it could already be read. */
function reveal(box) {
  const folded = ancestors(box).filter((group) => !group.open);
  if (folded.length) redrawAround(folded[0], () => folded.forEach((group) => (group.open = true)));
  if (box === root || (!folded.length && view.scale >= LEGIBLE && !wayTo(box).some(Boolean))) return;
  const scale = view.scale < LEGIBLE ? COMFORTABLE : view.scale;
  centre(box, scaleForWidth(box) < READABLE ? scale : Math.min(scale, scaleForWidth(box)));
}

function centre(box, scale) {
  view.scale = scale;
  const spare = stage.clientHeight - box.tall * view.scale;
  moveView(stage.clientWidth / 2 - box.x * view.scale, Math.max(0.4 * spare, MARGIN) - box.y * view.scale);
  pan(...wayTo(box));
}

/** The innermost box at a point of the screen. Along a row, the nearest counts. */
function boxAt(screenX, screenY, group = root) {
  const [x, y] = [(screenX - view.x) / view.scale, (screenY - view.y) / view.scale];
  const row = group.open ? group.children.filter((child) => child.y - MARGIN <= y && y <= child.y + child.tall) : [];
  const [nearest] = row.sort((a, b) => Math.abs(a.x - x) - Math.abs(b.x - x));
  return nearest ? boxAt(screenX, screenY, nearest) : group;
}
