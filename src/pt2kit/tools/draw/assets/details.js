// The side panel: all that is known of the selected box, with links along its edges.

const MOST_LISTED = 200;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function link(text, action, title = "") {
  return Object.assign(element("button", "link", text), { onclick: action, title });
}

const faint = (text) => element("span", "faint", text);
const row = (...children) => element("div", "row", ...children);
const linkTo = (box, text = box.name || box.title) => link(text, () => visit(box));
const joined = (items) => items.flatMap((item) => [", ", item]).slice(1);

function section(heading, rows) {
  const more = rows.length > MOST_LISTED ? [row(faint(`and ${rows.length - MOST_LISTED} more`))] : [];
  return rows.length ? [element("h3", "", heading), ...rows.slice(0, MOST_LISTED), ...more] : [];
}

function valueParts(value) {
  const name = value.source ? linkTo(value.source, value.name) : value.name;
  return value.type ? [name, faint(` ${value.type}`)] : [name];
}

function argumentRow([name, term]) {
  const parts = term.flatMap((token) => (typeof token === "number" ? valueParts(scene.values[token]) : token));
  return row(faint(name && `${name} = `), ...parts);
}

function resultRow(number) {
  const { name, type, users } = scene.values[number];
  const links = joined(users.slice(0, MOST_LISTED).map((user) => linkTo(user)));
  return row(name, faint(` ${type}`), element("br", ""), faint(users.length ? "used by " : "not used"), ...links);
}

function describeNode(box) {
  const trace = box.trace === undefined ? [] : [element("pre", "", scene.traces[box.trace])];
  return [
    ...section("Arguments", box.args.map(argumentRow)),
    ...section("Results", box.results.map(resultRow)),
    ...section("Stack trace", trace),
  ];
}

function describeGroup(box) {
  const nodes = leavesOf(box);
  const weights = new Set(nodes.flatMap((node) => node.taken).filter((value) => value.is_weight));
  const counts = new Map();
  for (const { target } of nodes) if (target) counts.set(target, (counts.get(target) ?? 0) + 1);
  const values = (numbers) => numbers.map((number) => row(...valueParts(scene.values[number])));
  const weightRow = ({ name, type }) => row(name.replace(`${box.module}.`, ""), faint(` ${type}`));
  return [
    ...section("Inputs", values(box.inputs)),
    ...section("Outputs", values(box.outputs)),
    ...section("Operators", [...counts].sort((a, b) => b[1] - a[1]).map(([name, n]) => row(faint(`${n} × `), name))),
    ...section("Weights", [...weights].map(weightRow)),
  ];
}

function showDetails(box) {
  const parts = box && [
    element("h2", "", box.name || box.module || box.title),
    element("div", "faint", box.target ?? box.kind),
    ...section("Module", box.module && !isGroup(box) ? [row(box.module)] : []),
    ...(isGroup(box) ? describeGroup(box) : describeNode(box)),
  ];
  byId("details").replaceChildren(...(parts ?? []));
  byId("details").scrollTop = 0;
  byId("panel").hidden = !box && !marks.found.length;
}

function showResults() {
  const { found, selected } = marks;
  const position = found.indexOf(selected);
  const first = Math.max(0, position - (position % MOST_LISTED));
  const items = found.slice(first, first + MOST_LISTED).map((box) => {
    const [name, note] = isGroup(box) ? [box.module ?? box.title, box.target] : [box.name, box.module];
    const item = element("button", box === selected ? "current" : "", name, faint(` ${note ?? ""}`));
    return Object.assign(item, { onclick: () => visit(box) });
  });
  byId("results").replaceChildren(...items);
  byId("results").hidden = !found.length;
  items[position - first]?.scrollIntoView({ block: "nearest" });
  const count = position < 0 ? `${found.length} found` : `${position + 1} of ${found.length}`;
  byId("count").textContent = byId("search").value.trim() ? count : "";
}
