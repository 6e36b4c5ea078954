// Rows and columns to pixels, as in geometry.py. `x` is a box's axis and `y` its top.

const [LINE, HEADER, ROW_GAP, PADDING, LANE] = [15, 26, 26, 10, 6];

function measure(box) {
  if (!box.open) {
    box.left = box.right = box.outer_width / 2;
    box.tall = box.height + LINE * box.captions.length;
    return;
  }
  const [lefts, rights, heights] = [[], [], []];
  for (const child of box.children) {
    measure(child);
    lefts[child.column] = Math.max(lefts[child.column] ?? 0, child.left + PADDING);
    rights[child.column] = Math.max(rights[child.column] ?? 0, child.right + PADDING);
    heights[child.row] = Math.max(heights[child.row] ?? 0, child.tall);
  }
  const last = box.wires.reduce((most, wire) => Math.max(most, wire.lane), Math.max(box.axis, lefts.length - 1));
  const middles = [];
  let width = 0;
  for (let column = 0; column <= last; column++) {
    middles.push(width + (lefts[column] ?? LANE));
    width = middles[column] + (rights[column] ?? LANE);
  }
  box.columns = middles.map((middle) => middle - middles[box.axis]);
  box.left = middles[box.axis] + LANE;
  box.right = Math.max(width + 2 * LANE, box.width) - box.left;
  box.above = [HEADER - LANE];
  for (const height of heights) box.above.push(box.above.at(-1) + ROW_GAP + (height ?? 0));
  box.tall = box.above.at(-1) + ROW_GAP;
}

/** Adds the box and those shown inside it to `shown`, parents first. */
function place(box, x, y, shown) {
  Object.assign(box, { x, y });
  shown.push(box);
  for (const child of box.open ? box.children : []) {
    place(child, x + box.columns[child.column], y + box.above[child.row + 1] - child.tall, shown);
  }
  return shown;
}

function wirePath(group, wire) {
  const source = group.children[wire.source];
  const x = source ? exitOf(source, wire.value) : entryOf(group, wire.value);
  const y = source ? source.y + (source.open ? source.tall : source.height) : group.y;
  const row = source ? source.row + 1 : 0;
  return wire.targets.map((number) => {
    const target = group.children[number];
    const last = target ? target.row : group.above.length - 1;
    const end = target ? entryOf(target, wire.value) : exitOf(group, wire.value);
    const lane = last > row ? bend(group, wire, row, x, laneOf(group, wire)) : "";
    const turn = bend(group, wire, last, lane ? laneOf(group, wire) : x, end);
    const arrow = target && !target.open ? "m-3.5 -6l3.5 6l3.5 -6" : "";
    return `M${x} ${y}${lane}${turn}V${target ? target.y : group.y + group.tall}${arrow}`;
  }).join("");
}

function bend(group, wire, row, start, end) {
  const top = group.y + group.above[row];
  if (start === end) return `V${top}`;
  const radius = Math.min(Math.abs(end - start) / 2, 6);
  const step = end > start ? radius : -radius;
  return `V${top + 7 + 4 * (wire.value % 3) - radius}q0 ${radius} ${step} ${radius}H${end - step}q${step} 0 ${step} ${radius}`;
}

const laneOf = (group, wire) => group.x + group.columns[wire.lane];

function entryOf(box, value) {
  if (!box.open) return spread(box, box.inputs, value);
  const wire = box.wireOf.get(value);
  const first = box.children[wire.targets[0]];
  return first.row === 0 ? entryOf(first, value) : laneOf(box, wire);
}

function exitOf(box, value) {
  if (!box.open) return spread(box, box.outputs, value);
  const wire = box.wireOf.get(value);
  return wire.lane === null ? exitOf(box.children[wire.source], value) : laneOf(box, wire);
}

function spread(box, values, value) {
  const step = Math.min(16, Math.floor(box.width / values.length));
  return box.x + step * (values.indexOf(value) - (values.length - 1) / 2);
}
