// The side panel and the breadcrumb: all that is known of the selected box, with links along its edges.

const MOST_LISTED = 200;
const MOST_ENDS = 8;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children) addTo(made, child);
  return made;
}

/** A line may break between the parts of a path, and at the underscores of a part too long for a line. */
function addTo(parent, child) {
  if (typeof child !== "string") return parent.append(child);
  const parts = child.split(/(?<=[./(])(?=[\p{L}_])/u).flatMap((part) => (/\S{25}/.test(part) ? part.split(/(?<=_)(?!_)/) : part));
  parts.forEach((part, n) => parent.append(...(n ? [document.createElement("wbr")] : []), part));
}

const link = (text, onclick) => Object.assign(element("button", "link", text), { onclick });
const linkTo = (box, text = nameOf(box)) => link(text, () => visit(box));
const faint = (text) => element("span", "faint", text);
const row = (...children) => element("div", "row", ...children);
const pairRow = ([name, ...value]) => element("div", "row pair", faint(`${name} `), element("span", "", ...value));
const legend = (keys, first) => element("div", "legend", ...keys.map((text, n) => element("span", `key shade-${first + n}`, text)));
const count = (number) => number.toLocaleString("en");
const typed = (type) => (type ? [" ", element("span", "faint type", type)] : []);

/** The first rows, and a link that adds more. */
function listOf(items, rowOf, most = MOST_LISTED) {
  const rows = items.slice(0, most).map((item) => rowOf(item));
  if (items.length <= most) return rows;
  const more = row(link(`and ${count(items.length - most)} more`, () => {
    const added = listOf(items.slice(most), rowOf);
    more.replaceWith(...added);
    Object.assign(added[0], { tabIndex: -1 }).focus();
  }));
  return [...rows, more];
}

function section(heading, items, rowOf, most) {
  return items.length ? [element("h3", "", heading), ...listOf(items, rowOf, most)] : [];
}

function valueParts({ source, name, type }) {
  return [source ? linkTo(source, name) : name, ...typed(type)];
}

function argumentRow([name, term]) {
  const parts = term.flatMap((token) => (typeof token === "number" ? valueParts(scene.values[token]) : token));
  const made = row(faint(name && `${name} = `));
  for (const part of parts) addTo(made, part);
  return made;
}

function userRow(user, ...before) {
  const where = placeOf(user);
  return row(...before, linkTo(user), faint(where ? ` in ${where}` : ""));
}

function resultRow(number) {
  const { name, type, users } = scene.values[number];
  const list = element("div", "users", faint(users.length ? "Used by" : "Not used"), ...listOf(users, userRow));
  return element("div", "", row(name, ...typed(type)), list);
}

/** Innermost first, since that line made the node. Code that torch generated comes last. */
function framesOf(trace) {
  const frames = trace.split(/\n\s*(?=File ")/).map((frame) => frame.trim().replace(/\n\s+/g, "\n  "));
  const isGenerated = (frame) => frame.startsWith('File "<eval_with_key>');
  return frames.filter(Boolean).reverse().sort((a, b) => isGenerated(a) - isGenerated(b));
}

const isTorchs = (frame) => /^File "(torch\/|<eval_with_key>)/.test(frame);
const onlyForwards = (frame) => frame.endsWith("(*args, **kwargs)");

function describeNode(box) {
  const frames = box.trace === undefined ? [] : framesOf(scene.traces[box.trace]);
  const own = frames.filter((frame) => !isTorchs(frame) && !onlyForwards(frame));
  return [
    ...section("Module", box.module ? [box.module] : [], (path) => row(path, faint(box.cls ? ` ${box.cls}` : ""))),
    ...section("Source", own.slice(0, 1), (frame) => element("pre", "source", frame)),
    ...section(box.target ? "Arguments" : "Comes from", box.args, argumentRow),
    ...section("Results", box.results, resultRow),
    ...section("Stack trace, innermost call first", frames, (frame) => element("pre", own.includes(frame) ? "frame" : "frame library", frame)),
  ];
}

function describeGroup(box) {
  const nodes = leavesOf(box);
  const weights = new Set(nodes.flatMap((node) => node.taken).filter((value) => value.is_weight));
  const counts = new Map();
  for (const { target } of nodes) if (target) counts.set(target, (counts.get(target) ?? 0) + 1);
  const valueRow = (number) => row(...valueParts(scene.values[number]));
  const weightRow = ({ name, type, users }) => {
    const user = users.find((node) => ancestors(node).includes(box));
    return row(linkTo(user, box.module ? name.replace(`${box.module}.`, "") : name), ...typed(type));
  };
  return [
    ...section("Inputs", box.inputs, valueRow, MOST_ENDS),
    ...section("Outputs", box.outputs, valueRow, MOST_ENDS),
    ...section("Operators", [...counts].sort((a, b) => b[1] - a[1]), ([name, n]) => row(faint(`${count(n)} × `), name)),
    ...section("Weights", [...weights], weightRow),
  ];
}

function describeProgram(program) {
  const ends = (kind) => program.children.filter((box) => box.kind === kind).flatMap(leavesOf);
  const endRow = (box) => {
    const value = scene.values[box.results[0]] ?? box.taken[0];
    return row(linkTo(box), ...typed(value?.type || box.lines[0]));
  };
  return [
    ...[...program.facts, ["Nodes", count(program.nodes)]].map(pairRow),
    ...section("Inputs", ends("input"), endRow, MOST_ENDS),
    ...section("Outputs", ends("output"), endRow, MOST_ENDS),
    ...section("Dynamic sizes", program.ranges, pairRow, MOST_ENDS),
  ];
}

function describe(box) {
  if (box.facts) return describeProgram(box);
  if (box !== root) return (isGroup(box) ? describeGroup : describeNode)(box);
  const programRows = (program) => element("section", "", element("h2", "", linkTo(program)), ...describeProgram(program));
  return listOf(root.children, programRows, MOST_ENDS);
}

const headingOf = (text) => Object.assign(element("h2", "", text), { id: "heading", tabIndex: -1 });

function showValue(number) {
  const { name, type, source, users } = scene.values[number];
  const ends = [...section("Made by", source ? [source] : [], userRow), ...section("Used by", users, userRow)];
  byId("details").replaceChildren(headingOf(name), element("div", "faint", type), ...ends);
}

function showDetails(box) {
  const heading = headingOf(box === root ? scene.title : nameOf(box));
  const measured = comparison ? describeErrors(box) : profile ? describeTime(box) : [];
  const sort = box.target ?? box.cls ?? box.kind;
  const program = programName(box);
  const notes = box === root
    ? [root.facts ? `program ${root.name}` : `${count(root.children.length)} programs`]
    : [sort, program && `in program ${program}`];
  const fold = Object.assign(element("button", "", box.open ? "Fold" : "Unfold"), { id: "fold", onclick: () => toggle(box) });
  byId("details").replaceChildren(
    element("header", "", heading, ...(isGroup(box) && box !== root ? [fold] : [])),
    ...notes.filter(Boolean).map((note) => element("div", "faint", note)),
    element("article", "", ...measured, ...box.details.map(pairRow), ...findingsIn(box), ...describe(box)),
  );
}

/** The lists that follow a box's own figures. */
function findingsIn(box) {
  const lists = !isGroup(box) ? [] : comparison ? listErrors(box) : profile ? listSlowest(box) : [];
  return lists.length ? [...lists, element("h3", "", box.facts ? "The program" : "")] : [];
}

function showBreadcrumb(box) {
  const textOf = (step) => (step === root ? scene.title : isGroup(step) ? step.title : nameOf(step));
  const links = [...ancestors(box), box].map((step) => linkTo(step, textOf(step)));
  links.at(-1).setAttribute("aria-current", "location");
  byId("place").replaceChildren(...links.flatMap((item) => [" › ", item]).slice(1));
  byId("place").scrollLeft = byId("place").scrollWidth;
}
