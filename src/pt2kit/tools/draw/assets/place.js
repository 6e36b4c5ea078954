// The reader's place: what is selected, unfolded and looked for. The URL holds it, and the history the view too.

/** Every change of place goes through here. One that is not `isNew` takes the place of the last. */
function go(change, isNew = true) {
  const before = address();
  record(false);
  change();
  showSelection();
  record(isNew && address() !== before, address());
}

function mark(box, value = null) {
  Object.assign(marks, { selected: box, value });
  return box;
}

function visit(box, isNew = true) {
  go(() => reveal(mark(box)), isNew);
}

function select(box, value) {
  go(() => mark(box, value));
}

function toggle(group) {
  go(() => {
    mark(group);
    redrawAround(group, () => (group.open = !group.open));
    bringIntoView(group);
  });
}

function showSelection() {
  const focused = document.activeElement;
  marks.selected = ancestors(marks.selected).find((group) => !group.open) ?? marks.selected;
  if (marks.value === null) showDetails(marks.selected);
  else showValue(marks.value);
  byId("details").scrollTop = 0;
  showBreadcrumb(marks.selected);
  markResult();
  drawMarks();
  // A link goes with the panel that it stood in.
  if (!focused.isConnected) (byId(focused.id) ?? byId("heading")).focus({ preventScroll: true });
}

function record(isNew, url) {
  try {
    history[isNew ? "pushState" : "replaceState"]({ ...view }, "", url);
  } catch (error) {
    // Browsers refuse it in a sandboxed frame, as in a notebook, and when it comes too often.
    if (error.name !== "SecurityError") throw error;
  }
}

/** Such as `#at=12&open=0-3,7&find=relu`, with the numbers of the selected box and of the open groups. */
function address() {
  const runs = [];
  groups.forEach((group, n) => {
    if (!group.open) return;
    if (groups[n - 1]?.open) runs.at(-1)[1] = n;
    else runs.push([n]);
  });
  const query = byId("search").value;
  const find = query && `&${new URLSearchParams({ find: query })}`;
  const value = marks.value === null ? "" : `&value=${marks.value}`;
  return `#at=${marks.selected.number}&open=${runs.map((run) => run.join("-")).join()}${value}${find}`;
}

/** Goes where the URL says. What it does not say, or says wrongly, is as in the overview. */
function restore() {
  const [, at, open, rest] = /^#at=(\d+)&open=([\d,-]*)(&.*)?$/.exec(location.hash) ?? [];
  const value = Number(/&value=(\d+)/.exec(rest)?.[1]);
  mark(boxes[at] ?? root, scene.values[value] && value);
  if (boxes[at]) {
    unfoldTo(0);
    for (const [first, last = first] of open.split(",").filter(Boolean).map((run) => run.split("-").map(Number))) {
      for (const group of groups.slice(first, last + 1)) group.open = true;
    }
    draw();
    showStart();
    if (marks.selected !== root && fitScale() < READABLE) centre(marks.selected, 1);
  } else {
    showOverview();
  }
  const query = new URLSearchParams(rest).get("find") ?? "";
  if (query !== byId("search").value) {
    byId("search").value = query;
    runSearch();
  }
  if (history.state?.scale) {
    view.scale = history.state.scale;
    moveView(history.state.x, history.state.y);
  }
  showSelection();
}
