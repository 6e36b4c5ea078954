// Rows and columns to pixels, as in geometry.py. `x` is a box's axis and `y` its top.

const [LINE, PITCH, HALF, HEADER, PADDING, ABOVE_TRACKS, BELOW_TRACKS] = [15, 8, 4, 16, 12, 8, 13];

function measure(box) {
  box.left = box.width / 2;
  box.right = Math.max(box.left, box.captions_end);
  box.tall = box.height + LINE * box.captions.length;
  [box.entries, box.exits] = [ports(box, box.inputs), ports(box, box.outputs)];
  if (!box.open) return;
  box.children.forEach(measure);
  measureColumns(box);
  measureRows(box);
  for (const entry of box.entries.values()) box.left = Math.max(box.left, box.heading_width - entry);
}

function measureColumns(box) {
  const [lefts, rights] = [[], []];
  for (const child of box.children) {
    lefts[child.column] = Math.max(lefts[child.column] ?? 0, padded(child.left));
    rights[child.column] = Math.max(rights[child.column] ?? 0, padded(child.right));
  }
  const last = box.wires.reduce((most, wire) => Math.max(most, wire.lane), Math.max(box.axis, lefts.length - 1));
  const middles = [];
  let width = 0;
  for (let column = 0; column <= last; column++) {
    middles.push(width + (lefts[column] ?? HALF));
    width = middles[column] + (rights[column] ?? HALF);
  }
  box.columns = middles.map((middle) => middle - middles[box.axis]);
  box.left = middles[box.axis] + PITCH;
  box.right = Math.max(width + 2 * PITCH, box.width) - box.left;
}

function measureRows(box) {
  const heights = [];
  for (const child of box.children) heights[child.row] = Math.max(heights[child.row] ?? 0, child.tall);
  box.turns = Array.from({ length: heights.length + 1 }, () => new Map());
  for (const wire of box.wires) route(box, wire);
  box.above = [HEADER];
  box.turns.forEach((turns, row) => {
    const gap = ABOVE_TRACKS + chooseTracks([...turns.values()]) + BELOW_TRACKS;
    box.above.push(box.above[row] + gap + (heights[row] ?? 0));
  });
  box.tall = box.above.at(-1);
}

function route(group, wire) {
  const [value, lane] = [wire.value, group.columns[wire.lane]];
  if (wire.source < 0) {
    const [row, end] = endOf(group, wire, wire.targets[0]);
    group.entries.set(value, row ? lane : end);
  }
  const [first, start] = startOf(group, wire);
  if (wire.targets.at(-1) < 0) group.exits.set(value, lane ?? start);
  group.turns[first].set(value, { start, ends: wire.lane === null ? [] : [lane] });
  for (const target of wire.targets) {
    const [row, end] = endOf(group, wire, target);
    if (!group.turns[row].has(value)) group.turns[row].set(value, { start: lane, ends: [] });
    group.turns[row].get(value).ends.push(end);
  }
}

function startOf(group, { source: number, value }) {
  const source = group.children[number];
  return source ? [source.row + 1, group.columns[source.column] + source.exits.get(value)] : [0, group.entries.get(value)];
}

function endOf(group, { value }, number) {
  const target = group.children[number];
  if (!target) return [group.turns.length - 1, group.exits.get(value)];
  return [target.row, group.columns[target.column] + target.entries.get(value)];
}

/** Adds the box and those shown inside it to `placed`, parents first. */
function place(box, x, y, placed) {
  Object.assign(box, { x, y });
  placed.push(box);
  for (const child of box.open ? box.children : []) {
    const top = box.kind === "programs" ? box.above[child.row] + HEADER : box.above[child.row + 1] - child.tall;
    place(child, x + box.columns[child.column], y + top, placed);
  }
  return placed;
}

function wirePath(group, wire) {
  const [source, [first, start]] = [group.children[wire.source], startOf(group, wire)];
  const y = source ? source.y + (source.open ? source.tall : source.height) : group.y;
  return wire.targets.map((number) => {
    const [target, [row, end]] = [group.children[number], endOf(group, wire, number)];
    const lane = row > first ? bend(group, wire, first, group.columns[wire.lane]) : "";
    const bottom = target ? target.y : group.y + group.tall;
    const arrow = target && !target.open ? "m-3.5 -6l3.5 6l3.5 -6" : "";
    return `M${group.x + start} ${y}${lane}${bend(group, wire, row, end)}V${bottom}${arrow}`;
  }).join("");
}

function bend(group, wire, row, end) {
  const [turn, top] = [group.turns[row].get(wire.value), group.y + group.above[row]];
  if (turn.start === end) return "";
  const aside = turn.sidesteps ? `V${top}l${HALF} ${HALF}` : "";
  const distance = end - turn.start - HALF * turn.sidesteps;
  const radius = Math.min(Math.abs(distance) / 2, HALF);
  const step = Math.sign(distance) * radius;
  return `${aside}V${top + ABOVE_TRACKS + turn.drop - radius}q0 ${radius} ${step} ${radius}`
    + `H${group.x + end - step}q${step} 0 ${step} ${radius}`;
}

const padded = (extent) => Math.floor((extent + PADDING) / PITCH) * PITCH + HALF;

function ports(box, values) {
  const spacing = 2 * PITCH * values.length <= box.width ? 2 : 1;
  const first = -Math.floor(((values.length - 1) * spacing) / 2);
  return new Map(values.map((value, n) => [value, (first + n * spacing) * PITCH]));
}

function chooseTracks(turns) {
  let height = 5;
  const isRight = (turn) => turn.right > turn.start;
  for (const crowd of crowdsOf(turns)) {
    crowd.sort((a, b) => isRight(b) - isRight(a) || (isRight(a) ? b.start - a.start : a.start - b.start));
    const [spacing, ends] = [clamp(Math.floor(80 / crowd.length), 2, 5), new Set()];
    crowd.forEach((turn, track) => {
      Object.assign(turn, { drop: track * spacing, sidesteps: ends.has(turn.start) });
      for (const end of turn.ends) ends.add(end);
    });
    height = Math.max(height, crowd.at(-1).drop);
  }
  return height;
}

function crowdsOf(turns) {
  for (const turn of turns) {
    turn.left = turn.ends.reduce((a, b) => Math.min(a, b), turn.start);
    turn.right = turn.ends.reduce((a, b) => Math.max(a, b), turn.start);
  }
  const crowds = [];
  let reach = -Infinity;
  for (const turn of turns.filter(({ left, right }) => left < right).sort((a, b) => a.left - b.left)) {
    if (turn.left > reach + PITCH) crowds.push([]);
    reach = Math.max(reach, turn.right);
    crowds.at(-1).push(turn);
  }
  return crowds;
}
