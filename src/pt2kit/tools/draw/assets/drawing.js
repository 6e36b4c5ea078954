// The elements of what is unfolded, and the marks of the selection and the search on them.

/** With the root selected, nothing is, unless `value` is the number of an edge's value. */
const marks = { selected: root, value: null, found: [] };
const HEADING = 24;
let shown = [];
let drawnWires = [];

function draw() {
  measure(root);
  shown = place(root, root.left, 0, []);
  const [borders, wires, fronts] = [0, 1, 2].map(() => shape("g", {}));
  drawnWires = [];
  for (const box of shown) {
    for (const wire of box.open ? box.wires : []) {
      const value = scene.values[wire.value];
      const path = shape("path", { class: "wire", "data-value": wire.value, d: wirePath(box, wire) }, wires);
      shape("title", {}, path).textContent = `${value.name}: ${value.type}`;
      drawnWires.push([path, wire.value]);
    }
    if (box === root) continue;
    if (box.open) rectangle("border", box.x - box.left, box.y, box.left + box.right, box.tall, borders);
    box.element = shape("g", { class: box.open ? "bar" : `box ${box.kind}${comparison ? errorShade(box) : profile ? timeShade(box) : ""}`, "data-box": box.number }, fronts);
    (box.open ? drawHeading : drawBox)(box, box.element);
  }
  byId("world").replaceChildren(borders, wires, fronts);
  drawMarks();
}

function drawHeading(box, parent) {
  const [x, width] = [box.x - box.left, box.left + box.right];
  rectangle("", x, box.y, width, HEADING, parent);
  label("heading", x + 9, box.y + 17, `▾ ${box.title}`, parent);
  // The title lies left of the edges that come in, and a note may lie right of them.
  const taken = [...box.entries.values()].reduce((most, entry) => Math.max(most, box.x + entry), x + box.heading_width);
  const note = box.share === undefined ? box.cls : percent(box.share);
  if (note && taken + 7 * note.length + 2 * PITCH < x + width) label("note", x + width - 9, box.y + 17, note, parent);
}

function drawBox(box, parent) {
  if (isGroup(box) && holdsLayers(box)) rectangle("shape", box.x - box.width / 2 + 4, box.y + 3, box.width, box.height, parent);
  rectangle("shape", box.x - box.width / 2, box.y, box.width, box.height, parent);
  label("title", box.x, box.y + 18, isGroup(box) ? `▸ ${box.title}` : box.title, parent);
  box.lines.forEach((line, n) => label("line", box.x, box.y + 34 + LINE * n, line, parent));
  box.captions.forEach((line, n) => label("caption", box.x + box.captions_start, box.y + box.height + 14 + LINE * n, line, parent));
}

function drawMarks() {
  const found = new Set(marks.found);
  const holding = new Set(marks.found.flatMap(ancestors));
  for (const box of shown.slice(1)) {
    box.element.classList.toggle("selected", box === marks.selected);
    box.element.classList.toggle("found", found.has(box));
    box.element.classList.toggle("holds", holding.has(box));
  }
  const lit = new Set([marks.value, ...marks.selected.inputs, ...marks.selected.outputs]);
  for (const [path, value] of drawnWires) {
    if (path.classList.toggle("lit", lit.has(value))) path.parentNode.append(path); // Over the others.
  }
}

function shape(tag, attributes, parent) {
  const element = document.createElementNS(byId("canvas").namespaceURI, tag);
  for (const name in attributes) element.setAttribute(name, attributes[name]);
  parent?.append(element);
  return element;
}

function rectangle(kind, x, y, width, height, parent) {
  shape("rect", { class: kind, x, y, width, height, rx: 7 }, parent);
}

function label(kind, x, y, text, parent) {
  const element = shape("text", { class: kind, x, y }, parent);
  element.textContent = text;
  return element;
}
