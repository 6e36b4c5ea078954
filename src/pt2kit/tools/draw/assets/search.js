// Finding boxes by their paths, names, operators, arguments, weights and types, and listing what was found.

const DTYPES = { f: "float", bf: "bfloat", i: "int", u: "uint", c: "complex" };
const isNumber = (word) => /^\d+$/.test(word);
/** A shape is one word, however it is spaced. */
const normal = (text) => text.toLowerCase().replace(/([,[])\s+/g, "$1");

/** The boxes that have every word, best first. */
function findBoxes(query) {
  const words = normal(query).split(/\s+/).filter(Boolean);
  if (!words.length) return [];
  const having = (test) => boxes.filter((box) => words.every((word, n) => test(textsOf(box), word, n)));
  const patterns = words.map(patternOf);
  // A number is a part of a path. Only if no path has it may it be a size or an argument.
  let found = having(({ path, all }, word, n) => (isNumber(word) ? path.includes(word) : patterns[n].test(all)));
  if (!found.length) found = having(({ all }, word, n) => patterns[n].test(all));
  const ranks = new Map(found.map((box) => [box, rankOf(box, words, patterns)]));
  return found.sort((a, b) => ranks.get(a).map((rank, n) => rank - ranks.get(b)[n]).find(Boolean) ?? 0);
}

/** No number is the start or the end of another, and `float16` is no part of `bfloat16`. */
function patternOf(word) {
  const isDtype = /^(f|float|i|int|u)\d/.test(word);
  const before = isDtype || isNumber(word) ? "(?<![a-z\\d])" : /^\d/.test(word) ? "(?<!\\d)" : "";
  return new RegExp(before + word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + (/\d$/.test(word) ? "(?!\\d)" : ""));
}

function textsOf(box) {
  if (box.texts) return box.texts;
  const values = [...box.taken.filter((value) => value.is_weight), ...box.results.map((n) => scene.values[n])];
  const spelledOut = (type) => type.replace(/^(bf|f|i|u|c)(?=\d)/, (short) => DTYPES[short]);
  const own = normal([programName(box), box.module, box.cls, (isGroup(box) || box.facts) && box.title].filter(Boolean).join(" "));
  const details = [box.name, box.target, ...box.args.map(([name]) => name), ...(isGroup(box) ? [] : [box.title, ...box.lines])];
  const all = [own, ...details, ...values.flatMap(({ name, type }) => [name, type, spelledOut(type)])];
  const path = [programName(box), box.module, !box.target && box.name].filter(Boolean).join(".");
  return (box.texts = { own, path: path.match(/\d+/g) ?? [], all: normal(all.join(" ")) });
}

/** Lower is better: modules, then exact names, then whole groups, then words in their order, then what is outermost. */
function rankOf(box, words, patterns) {
  const { own, all } = textsOf(box);
  const isModule = box.cls !== undefined && patterns.every((pattern) => pattern.test(own));
  const names = [box.name, box.module && isModule ? box.module : box.title];
  const isNamed = names.some((name) => name?.toLowerCase() === words.join(" "));
  let rest = all;
  const isInOrder = patterns.every((pattern) => {
    const match = pattern.exec(rest);
    return match && ((rest = rest.slice(match.index + match[0].length)), true);
  });
  return [!isModule, !isNamed, isModule && !isGroup(box), !isInOrder, isModule ? (box.module?.split(".").length ?? 0) : 0];
}

/** The hit that the reader was last led to, and the first of those that are listed. */
const hits = { current: -1, first: 0 };

function showResults() {
  const { found } = marks;
  const listed = found.slice(hits.first, hits.first + MOST_LISTED);
  byId("results").replaceChildren(...listed.map((box, n) => {
    const where = isGroup(box) ? box.cls ?? box.kind : placeOf(box) ?? (!box.target && box.kind);
    const note = [programName(box), where].filter(Boolean).join(" · ");
    const item = element("button", "", nameOf(box), faint(` ${note}`));
    return Object.assign(item, { onclick: () => visitHit(hits.first + n) });
  }));
  byId("results").scrollTop = 0;
  byId("found").hidden = !found.length;
  byId("pages").hidden = listed.length === found.length;
  byId("listed").textContent = `Showing ${count(hits.first + 1)} to ${count(hits.first + listed.length)} of ${count(found.length)}`;
  markResult();
}

function markResult() {
  const { found, selected } = marks;
  const isCurrent = found[hits.current] === selected;
  byId("results").querySelector(".current")?.classList.remove("current");
  const item = isCurrent ? byId("results").children[hits.current - hits.first] : null;
  item?.classList.add("current");
  item?.scrollIntoView({ block: "nearest" });
  const text = isCurrent ? `${count(hits.current + 1)} of ${count(found.length)}` : `${count(found.length)} found`;
  byId("count").textContent = byId("search").value.trim() ? text : "";
}

function listHitsAround(position) {
  const first = position - (position % MOST_LISTED);
  if (first === hits.first) return;
  hits.first = first;
  showResults();
}

function turnPage(step) {
  const pages = Math.ceil(marks.found.length / MOST_LISTED);
  listHitsAround(((hits.first / MOST_LISTED + step + pages) % pages) * MOST_LISTED);
}

function runSearch() {
  marks.found = findBoxes(byId("search").value);
  Object.assign(hits, { current: -1, first: 0 });
  showResults();
  drawMarks();
}

function changeSearch() {
  runSearch();
  record(false, address());
}

/** Going from hit to hit is one step of the history. */
function visitHit(position) {
  const isFirst = marks.found[hits.current] !== marks.selected;
  hits.current = position;
  listHitsAround(position);
  visit(marks.found[position], isFirst);
}

function stepThroughHits(step) {
  const { length } = marks.found;
  if (length) visitHit(((hits.current < 0 ? Math.min(step, 0) : hits.current + step) + length) % length);
}
