// On the page of a comparison: the verdict, the colours by relative error, and what the panel says of it.

const ERROR_SHADES = ["none", "below 1e-6", "1e-6", "1e-4", "1e-2", "1 or more"];
const ROLES = { first: "The two first diverge here.", nan_in_a: "A makes its first NaN here.", nan_in_b: "B makes its first NaN here." };
if (comparison?.ok) ROLES.first = "Within the tolerance, the two diverge most here.";

/** Errors come as text, since JSON has no infinity. A group has the largest of those inside it. */
for (const box of [...boxes].reverse()) {
  for (const key of ["error", "added"]) if (box[key] !== undefined) box[key] = Number(box[key]);
  box.isFirst ||= box.roles.includes("first");
  if (box.parent && box.error !== undefined) box.parent.error = Math.max(box.parent.error ?? 0, box.error);
  if (box.parent) box.parent.isFirst ||= box.isFirst;
}

/** In the `Comparison`, null stands for infinity. */
const errorText = (error) => (error === Infinity || error === null ? "∞" : error ? error.toExponential(1) : "0");
const changedRows = (names) => (names.length ? [pairRow(["Changed", names.join(", ")])] : []);

function errorShade({ error, isFirst }) {
  const shade = error === undefined ? "unknown" : error && clamp(Math.floor(Math.log10(error) / 2) + 5, 1, 5);
  return ` shade-${shade}${isFirst ? " first" : ""}`;
}

function verdict(tag) {
  const { ok, outputs, state } = comparison;
  const differs = (checks) => checks.some((check) => !check.ok);
  const failure = differs(outputs) ? "The outputs differ" : differs(state) ? "The state differs" : "The comparison fails";
  return element(tag, `verdict ${ok ? "passes" : "fails"}`, ok ? "The outputs agree" : failure);
}

function toleranceOf({ rtol, atol }) {
  const text = (bound) => (bound && bound < 0.01 ? bound.toExponential() : bound);
  if (rtol === null || (rtol === 0 && atol === 0)) return "exact";
  return `rtol ${text(rtol)} for each element, atol ${text(atol) ?? "from the rounding around it"}`;
}

function toleranceRows(checks) {
  const subtracted = checks.filter((check) => check.rtol !== null);
  const texts = subtracted.map((check) => [check.type.split("[")[0], toleranceOf(check)].join(": "));
  return [...new Set(texts.length ? texts : ["exact"])].map((text) => pairRow(["Tolerance", text]));
}

function checkRow(check) {
  const { model, example, name, ok, relative, index, expected, actual } = check;
  const box = boxes.find((end) => end.kind === "output" && end.name === name && end.program.name === model);
  const beyond = `${count(check.beyond)} of ${count(check.elements)} elements are beyond the tolerance. `;
  const values = `${expected} in A, ${actual} in B`;
  const detail = index ? `${ok ? "" : beyond}Furthest apart at [${index.join(", ")}]: ${values}` : ok ? "equal" : values;
  const mark = element("span", ok ? "passes" : "fails", ok ? "ok" : "differs");
  const first = row(mark, ` ${errorText(relative)} `, box ? linkTo(box) : name, faint(` ${model} #${example}`));
  return element("div", "check", first, element("div", "users faint", detail));
}

/** A node that the `Comparison` names under `role`. One of B leads to its counterpart. */
function placeRows(heading, role) {
  if (!comparison[role]) return [];
  const { module, node, operator, source, other, only_in, weights = [], added } = comparison[role];
  const box = boxes.find((one) => one.roles.includes(role));
  const rows = [
    ["Node", box ? linkTo(box, node) : node, ` (${operator})`],
    ["Module", module || "the model itself"],
    only_in && ["Only in", only_in.toUpperCase()],
    other && ["Node in B", `${other.node} (${other.operator})`],
    added !== undefined && ["Adds", errorText(added)],
    source && ["Source", source],
  ].filter(Boolean);
  return [element("h3", "", heading), ...changedRows(weights), ...rows.map(pairRow)];
}

function describeComparison() {
  const { a, b, ok, outputs, state, problems, notes, model, example } = comparison;
  const worstFirst = (checks) => [...checks].sort((x, y) => x.ok - y.ok || (y.relative ?? Infinity) - (x.relative ?? Infinity) || 0);
  return [
    verdict("div"),
    ...problems.map((problem) => pairRow(["Problem", problem])),
    ...toleranceRows([...outputs, ...state]),
    pairRow(["Sides", `A is ${a}, and B is ${b}`]),
    ...section("Relative error of each output", worstFirst(outputs), checkRow, MOST_ENDS),
    ...section("Relative error of the state", worstFirst(state), checkRow, MOST_ENDS),
    ...section("Notes", notes, (note) => row(note)),
    ...placeRows(`${ok ? "Within the tolerance, they diverge most" : "They first diverge"} in ${model} #${example}`, "first"),
    ...placeRows("The first NaN of A", "nan_in_a"),
    ...placeRows("The first NaN of B", "nan_in_b"),
    element("h3", "", "Colours: the relative error, which is the norm of the difference over that of the value"),
    legend(ERROR_SHADES, 0),
  ];
}

function describeErrors(box) {
  if (box === root) return describeComparison();
  const error = box.error === undefined ? "not compared" : errorText(box.error) + (isGroup(box) ? " at most, inside it" : "");
  return [
    ...box.roles.map((role) => row(ROLES[role])),
    pairRow(["Relative error", error]),
    ...(box.added === undefined ? [] : [pairRow(["Added here", errorText(box.added)])]),
    ...changedRows(box.changed),
  ];
}

function listErrors(group) {
  const nodes = leavesOf(group);
  const adding = nodes.filter((node) => node.added).sort((a, b) => b.added - a.added || 0);
  const changed = new Map(nodes.flatMap((node) => node.changed.map((name) => [name, node])));
  return [
    ...section("Nodes by the relative error that they add", adding, (node) => userRow(node, `${errorText(node.added)} `), MOST_ENDS),
    ...section("Weights that changed", [...changed], ([name, node]) => row(linkTo(node, name)), MOST_ENDS),
  ];
}
