// What the mouse and fingers do on the drawing.

const canvas = byId("canvas");

function pointOf(event) {
  const { left, top } = stage.getBoundingClientRect();
  return { x: event.clientX - left, y: event.clientY - top };
}

canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const [dx, dy] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode ? 30 : 1));
  const { x, y } = pointOf(event);
  if (event.ctrlKey || event.metaKey) zoom(Math.exp(-clamp(dy, -25, 25) / 100), x, y);
  else if (event.shiftKey) pan(-(dx || dy), 0);
  else pan(-dx, -dy);
}, { passive: false });

/** Where each pointer that is down on the drawing last moved it. */
const pointers = new Map();
let wasDragged = false;

/** The middle of the first two pointers, and how far apart they are. */
function grip() {
  const [a, b = a] = pointers.values();
  return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, span: Math.hypot(a.x - b.x, a.y - b.y) };
}

canvas.onpointerdown = (event) => {
  if (event.button === 2) return;
  if (event.isPrimary) pointers.clear();
  pointers.set(event.pointerId, pointOf(event));
  wasDragged = pointers.size > 1;
};

addEventListener("pointermove", (event) => {
  if (!pointers.has(event.pointerId)) return;
  const [before, point] = [grip(), pointOf(event)];
  wasDragged ||= Math.hypot(point.x - before.x, point.y - before.y) > 4;
  if (!wasDragged) return;
  pointers.set(event.pointerId, point);
  const after = grip();
  if (before.span && after.span) zoom(after.span / before.span, before.x, before.y);
  pan(after.x - before.x, after.y - before.y);
});

for (const end of ["pointerup", "pointercancel"]) addEventListener(end, (event) => pointers.delete(event.pointerId));

/** An edge is too thin to hit, so one that is a few pixels away counts. */
function wireNear({ clientX, clientY }) {
  const offsets = [0, 1, -1, 2, -2, 3, -3, 4, -4].flatMap((offset) => [[offset, 0], [0, offset]]);
  return offsets.map(([dx, dy]) => document.elementFromPoint(clientX + dx, clientY + dy)).find((found) => found?.matches(".wire"));
}

canvas.onclick = (event) => {
  // The second click of a double click would undo the first.
  if (wasDragged || event.detail > 1) return;
  const box = boxes[event.target.closest("[data-box]")?.dataset.box] ?? root;
  const wire = box === root && wireNear(event);
  if (wire) select(root, Number(wire.dataset.value));
  else if (isGroup(box) && box !== root) toggle(box);
  else select(box);
};

const scroller = byId("scroll");
scroller.onpointerdown = (event) => {
  event.preventDefault();
  scroller.setPointerCapture(event.pointerId);
  scroller.onpointermove(event);
};
scroller.onpointermove = (event) => {
  if (scroller.hasPointerCapture(event.pointerId)) scrollToPart(pointOf(event).y / stage.clientHeight);
};
