// From what a reader types to boxes: by their paths, names, operators, arguments, weights and types.

const DTYPES = { f: "float", bf: "bfloat", i: "int", u: "uint", c: "complex" };
const FILLERS = new Set(["a", "the", "of", "in", "at", "on", "for", "from", "inside", "number"]);
const SYNONYMS = [
  ["attention", "attn"], ["mlp", "ffn", "feedforward", "feed_forward", "intermediate", "densereludense"],
  ["query", "q_proj"], ["key", "k_proj"], ["value", "v_proj"],
];
const ORDINALS = { first: 0, second: 1, third: 2, fourth: 3, fifth: 4, last: -1 };
const MOST_NEAREST = 5;
const isNumber = (word) => /^\d+$/.test(word);
const singular = (word) => word.replace(/(?<=..)s$/, "");
const meansLayer = (name) => /(layer|block|stage)$|^(h|blk)$/.test(name);
/** A shape is one word, however it is spaced. */
const normal = (text) => text.toLowerCase().replace(/([,[])\s+/g, "$1");

/** The boxes that were `found`, best first, or else `advice` and the `nearest` boxes. */
function answerTo(query) {
  const terms = termsOf(wordsOf(query));
  if (!terms.length) return { found: [] };
  // A number is a part of a path. Only if no path has it may it be a size or an argument.
  let found = having(terms, "has");
  if (!found.length) found = having(terms, "mayHave");
  if (found.length) return { found: sorted(found, (box) => rankOf(box, terms, normal(query).trim())) };
  return { found, advice: terms.map((term) => rangeAdvice(term, terms)).find(Boolean), nearest: nearestTo(terms) };
}

const having = (terms, test) => boxes.filter((box) => terms.every((term) => term[test](textsOf(box))));

function sorted(found, ranksOf) {
  const ranks = new Map(found.map((box) => [box, ranksOf(box)]));
  return found.sort((a, b) => ranks.get(a).map((rank, n) => rank - ranks.get(b)[n]).find(Boolean) ?? 0);
}

/** A word that some box has is taken as it is. Any other may be a path in another spelling, or a plural. */
function wordsOf(query) {
  const occurs = (word) => having([plainTerm(word)], "mayHave").length > 0;
  const respelled = (word) => {
    if (occurs(word) || /^((b?f|b?float|u?int|i|u)\d+|bool)?\[/.test(word)) return word;
    const dotted = word.replace(/(\w+)\[-1\]/g, ".last.$1").replace(/\[(\d+)\]/g, ".$1");
    if (occurs(dotted)) return dotted;
    const parts = dotted.replace(/([a-z]+)_?(\d+)\b/g, (whole, name, number) => (meansLayer(singular(name)) ? `${name}.${number}` : whole));
    return parts.split(/[^\p{L}\d_]+/u).filter(Boolean).map((part) => (occurs(part) || !occurs(singular(part)) ? part : singular(part)));
  };
  const typed = normal(query).replace(/feed[ -]forward/, "feedforward").replace(/'s\b/g, "").split(/\s+/).filter(Boolean);
  const words = typed.flatMap(respelled);
  return words.every((word) => FILLERS.has(word)) ? words : words.filter((word) => !FILLERS.has(word));
}

/** "layer 3" and "last layer" are one term each. */
function termsOf(words) {
  const terms = [];
  for (let n = 0; n < words.length; n++) {
    const [word, next = ""] = [words[n], words[n + 1]];
    const ordinal = /^\d+(st|nd|rd|th)$/.test(word) ? parseInt(word) - 1 : Object.hasOwn(ORDINALS, word) ? ORDINALS[word] : null;
    let term = isNumber(next) && indexTerm(word, Number(next));
    if (ordinal !== null && meansLayer(singular(next))) term = indexTerm(next, numbersOf(stacksCalled(next)).at(ordinal) ?? ordinal);
    terms.push(term || plainTerm(word));
    if (term) n++;
  }
  return terms;
}

/** No number is the start or the end of another, and `float16` is no part of `bfloat16`. */
function plainTerm(word) {
  const isDtype = /^(f|float|i|int|u)\d/.test(word);
  const before = isDtype ? "(?<![a-z\\d])" : isNumber(word) ? "(?<!\\w)" : /^\d/.test(word) ? "(?<!\\d)" : "";
  const alike = SYNONYMS.find((words) => words.includes(word))?.join("|") ?? word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const pattern = new RegExp(before + alike + (/\d$/.test(word) ? "(?!\\d)" : ""));
  const mayHave = ({ all }) => pattern.test(all);
  return { word, pattern, mayHave, has: isNumber(word) ? ({ path }) => path.includes(word) : mayHave };
}

/** The member `number` of the stacks that `word` may mean. After "layer", a number is never a size. */
function indexTerm(word, number) {
  const stacks = stacksCalled(word, number);
  if (!stacks.length) return null;
  const names = new Set(stacks.map(({ name }) => name));
  const own = ({ indices }) => indices.filter(({ name }) => names.has(name));
  const has = (texts) => own(texts).some((index) => index.number === number);
  const apart = meansLayer(singular(word)) ? null : [plainTerm(word), plainTerm(String(number))];
  return { word: singular(word), number, stacks, own, has, mayHave: (texts) => has(texts) || apart?.every((term) => term.mayHave(texts)) };
}

/** The indices in the stacks of that name. "layer" also means those that a model calls otherwise, such as `h`. */
function stacksCalled(word, number) {
  const all = boxes.flatMap((box) => textsOf(box).indices);
  const name = singular(word);
  const tests = [(other) => other === name, ...(meansLayer(name) ? [meansLayer, () => true] : [])];
  const [own, alike = [], any = []] = tests.map((test) => all.filter((index) => test(index.name)));
  const choices = [own, alike, any].filter((indices) => indices.length);
  const hasNumber = (indices) => indices.some((index) => index.number === number);
  return (name === "layer" && hasNumber(alike) && !hasNumber(own) ? alike : choices[0]) ?? [];
}

const numbersOf = (indices) => [...new Set(indices.map(({ number }) => number))].sort((a, b) => a - b);

function textsOf(box) {
  if (box.texts) return box.texts;
  const values = [...box.taken.filter((value) => value.is_weight), ...box.results.map((n) => scene.values[n])];
  const spelledOut = (type) => type.replace(/^(bf|f|i|u|c)(?=\d)/, (short) => DTYPES[short]);
  const own = normal([programName(box), box.module, box.cls, (isGroup(box) || box.facts) && box.title].filter(Boolean).join(" "));
  const lines = box.lines.filter((line) => !/ [KMGT]?i?B$| of the time$|^relative error/.test(line));
  const details = [box.name, box.target, ...box.args.map(([name]) => name), ...(isGroup(box) ? [] : [box.title, ...lines])];
  const all = [own, ...details, ...values.flatMap(({ name, type }) => [name, type, spelledOut(type)])];
  const path = [programName(box), box.module, !box.target && box.name].filter(Boolean).join(".");
  // Such as `h.3` in a list of modules, or `layer3` as an attribute.
  const numbered = (box.module ?? "").toLowerCase().matchAll(/(?<=^|\.)(?:([^.]*)\.|(\w*(?:layer|block|stage))_?|^)(\d+)(?=\.|$)/g);
  const indices = [...numbered].map(({ 1: list, 2: stem, 3: number, index, input }) => (
    { name: singular(list ?? stem ?? ""), stack: input.slice(0, index) + (list ?? stem ?? ""), number: Number(number) }
  ));
  return (box.texts = { own, indices, path: path.match(/\d+/g) ?? [], all: normal(all.join(" ")) });
}

const depthOf = (box) => box.module?.split(".").length ?? 0;

/** Lower is better: modules, then exact names, then whole groups, then words in their order, then what is outermost. */
function rankOf(box, terms, query) {
  const { own, all } = textsOf(box);
  const patterns = terms.map(({ pattern }) => pattern).filter(Boolean);
  const isModule = box.cls !== undefined && patterns.every((pattern) => pattern.test(own));
  const names = [box.name, box.module && isModule ? box.module : box.title];
  const isNamed = names.some((name) => name?.toLowerCase() === query);
  let rest = all;
  const isInOrder = patterns.every((pattern) => {
    const match = pattern.exec(rest);
    return match && ((rest = rest.slice(match.index + match[0].length)), true);
  });
  return [!isModule, !isNamed, isModule && !isGroup(box), !isInOrder, isModule ? depthOf(box) : 0];
}

/** Says so if the number of `term` is past the ends of the stacks that the other terms lead to. */
function rangeAdvice(term, terms) {
  if (!term.stacks) return "";
  const others = having(terms.filter((other) => other !== term), "has");
  const meant = new Set(others.flatMap((box) => term.own(textsOf(box))).map(({ stack }) => stack));
  const numbers = numbersOf(term.stacks.filter(({ stack }) => !meant.size || meant.has(stack)));
  if (numbers[0] <= term.number && term.number <= numbers.at(-1)) return "";
  return `There is no ${term.word} ${term.number}. The ${term.word}s run from ${numbers[0]} to ${numbers.at(-1)}.`;
}

const pairsIn = (word) => new Set([...`^${word}`].map((letter, n) => letter + (word[n] ?? "$")));

/** The boxes whose names share most pairs of letters with the words, and whose numbers are closest. */
function nearestTo(terms) {
  const scorers = terms.map((term) => {
    if (term.stacks) return (texts) => Math.max(0, ...term.own(texts).map(({ number }) => 0.5 + 0.5 / (1 + Math.abs(number - term.number))));
    const [wanted, known] = [pairsIn(term.word), new Map()];
    const likeness = (name) => {
      if (!known.has(name)) known.set(name, (2 * [...pairsIn(name)].filter((pair) => wanted.has(pair)).length) / (wanted.size + name.length + 1));
      return known.get(name);
    };
    const namesIn = ({ all }) => (isNumber(term.word) ? [] : [...all.split(/[\s.]/), ...all.split(/[\s._]/)]);
    return (texts) => (term.has(texts) ? 1 : namesIn(texts).reduce((most, name) => Math.max(most, likeness(name)), 0));
  });
  const scoreOf = (box) => scorers.map((scorer) => scorer(textsOf(box))).reduce((sum, score) => sum + (score < 0.4 ? 0 : score), 0);
  return sorted(boxes.filter(scoreOf), (box) => [-scoreOf(box), !box.cls, depthOf(box)]).slice(0, MOST_NEAREST);
}
