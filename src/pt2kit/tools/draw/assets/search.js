// Listing what a search found, and going through it.

/** The hit that the reader was last led to, and the first of those that are listed. The rest is for a search with none. */
const hits = { current: -1, first: 0, advice: "", nearest: [] };

function resultItem(box, onclick) {
  const where = isGroup(box) ? box.cls ?? box.kind : placeOf(box) ?? (!box.target && box.kind);
  const note = [programName(box), where].filter(Boolean).join(" · ");
  return Object.assign(element("button", "", nameOf(box), faint(` ${note}`)), { onclick });
}

function showResults() {
  const { found } = marks;
  const listed = found.slice(hits.first, hits.first + MOST_LISTED);
  const items = listed.map((box, n) => resultItem(box, () => visitHit(hits.first + n)));
  byId("results").replaceChildren(...items, ...hits.nearest.map((box) => resultItem(box, () => visit(box))));
  byId("advice").textContent = [hits.advice, hits.nearest.length && "The nearest names are:"].filter(Boolean).join(" ");
  byId("advice").hidden = !byId("advice").textContent;
  byId("results").scrollTop = 0;
  byId("found").hidden = !found.length && byId("advice").hidden;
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
  const { found, advice = "", nearest = [] } = answerTo(byId("search").value);
  marks.found = found;
  Object.assign(hits, { current: -1, first: 0, advice, nearest });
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
  const isInList = byId("found").contains(document.activeElement);
  hits.current = position;
  listHitsAround(position);
  visit(marks.found[position], isFirst);
  if (isInList) byId("results").querySelector(".current").focus();
}

function stepThroughHits(step) {
  const { length } = marks.found;
  if (length) visitHit(((hits.current < 0 ? Math.min(step, 0) : hits.current + step) + length) % length);
}
