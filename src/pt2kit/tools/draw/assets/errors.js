// On the page of a comparison: the colours by relative error, and what the panel says of it.

const SHADES = ["none", "below 1e-6", "1e-6", "1e-4", "1e-2", "1 or more"];
/** Errors come as text, since JSON has no infinity. A group has the largest of those inside it. */
for (const box of [...boxes].reverse()) {
  for (const key of ["error", "added"]) if (box[key] !== undefined) box[key] = Number(box[key]);
  if (box.parent && box.error !== undefined) {
    box.parent.error = Math.max(box.parent.error ?? 0, box.error);
    box.parent.is_first ||= box.is_first;
  }
}

const isComparison = root.error !== undefined;
const errorText = (error) => (error === Infinity ? "∞" : error ? error.toExponential(1) : "0");

function shadeOf({ error, is_first }) {
  if (!isComparison) return "";
  const shade = error === undefined ? "unknown" : error && clamp(Math.floor(Math.log10(error) / 2) + 5, 1, 5);
  return ` shade-${shade}${is_first ? " parting" : ""}`;
}

function describeErrors(box) {
  if (!isComparison) return [];
  const pair = (name, value) => element("div", "row pair", faint(`${name} `), element("span", "", value));
  if (box.error === undefined) return [pair("Error", "not compared")];
  if (!isGroup(box)) {
    const own = box.added === undefined ? [] : [pair("Added here", errorText(box.added))];
    return [pair("Error", errorText(box.error)), ...own, ...(box.is_first ? [row("The two first part here.")] : [])];
  }
  const nodes = leavesOf(box);
  const nodeRow = (node) => row(`${errorText(node.added)} `, linkTo(node), faint(node.module ? ` in ${node.module}` : ""));
  const adding = nodes.filter((node) => node.added).sort((a, b) => b.added - a.added || 0);
  const key = (text, n) => element("span", `key shade-${n}`, text);
  return [
    pair("Largest error", errorText(box.error)),
    ...(box === root ? [element("div", "legend", ...SHADES.map(key))] : []),
    ...section("They first part at", nodes.filter((node) => node.is_first), nodeRow),
    ...section("Nodes by the error that they add", adding, nodeRow, MOST_ENDS),
    element("h3", "", ""),
  ];
}
