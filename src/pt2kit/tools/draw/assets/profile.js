// On the page of a profile: the colours by share of a call's time, and what the panel says of it.

const SHARES = [0.001, 0.01, 0.1, 0.3];
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const timeShade = ({ share }) => ` shade-${share === undefined ? "unknown" : 1 + SHARES.filter((least) => share >= least).length}`;

function describeTime(box) {
  const { seconds, runtime, threads, calls } = profile;
  const time = (share) => `${(1000 * seconds * share).toFixed(3)} ms`;
  if (box !== root) return [pairRow(["Time", box.share === undefined ? "none of its own" : `${time(box.share)}, ${percent(box.share)} of a call`])];
  return [
    pairRow(["Time", `${time(1)} a call, with each step at its least in ${calls} ${calls === 1 ? "call" : "calls"}`]),
    pairRow(["Runtime", `${runtime}, with ${threads} ${threads === 1 ? "thread" : "threads"}`]),
    element("h3", "", "Colours: the share of a call's time"),
    legend(["below 0.1%", ...SHARES.map((least) => `${100 * least}% up`)], 1),
  ];
}

function listSlowest(group) {
  const timed = leavesOf(group).filter((node) => node.share).sort((a, b) => b.share - a.share);
  return section("Slowest nodes", timed, (node) => userRow(node, `${percent(node.share)} `), MOST_ENDS);
}
