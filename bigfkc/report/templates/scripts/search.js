// A card matches if each word of the search begins some word in its elements of class "own". A slash parts
// alternatives, and a number also finds the cluster that has it.
const FIRST_CARDS = 12;
const UNSPACED = /^[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}]/u;
let showsEveryCard = false;

// Cut an English plural or tense back to the part that all the word's forms share.
const findStem = (word) => word.replace(/(?<=^[a-z]{3,})(?:ies|(?<=[sxz]|[cs]h)es|(?<!s)s)$|(?<=^[a-z]{4,})(?:ed|ing)$/i, "");

function makeWordPattern(word) {
  const start = /^[\p{L}\p{N}]/u.test(word) && !UNSPACED.test(word) ? "(?<![\\p{L}\\p{M}\\p{N}])" : "";
  const escape = (text) => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/(?<=.)-(?=.)/gu, "[- ]");
  return `${start}(?:${escape(word)}|${escape(findStem(word))})`;
}

const makePattern = (term) => `(?:${(term.match(/[^/]+/g) ?? [term]).map(makeWordPattern).join("|")})`;

// Return Infinity if the card does not match. Otherwise lower is better: a name beats a trait, which beats an example.
function rankCard(card, tests) {
  const texts = queryAll(".own", card).map((part) => part.textContent);
  const places = tests.map((test) => texts.findIndex((text) => test.test(text)));
  return places.includes(-1) ? Infinity : places.reduce((sum, place) => sum + place, 0);
}

function markMatches(card, patterns) {
  const anyWord = patterns.length && new RegExp(`(${patterns.join("|")})`, "iu");
  for (const part of queryAll(".own", card)) {
    const pieces = anyWord ? part.textContent.split(anyWord) : [part.textContent];
    part.replaceChildren(...pieces.map((text, i) => (i % 2 ? createElement("mark", { className: "match", textContent: text }) : text)));
  }
  // Folded rows are opened if a word is found nowhere else.
  const visibleText = queryAll(".own:not(details *)", card).map((part) => part.textContent).join("\n");
  const needsFolded = patterns.some((pattern) => !new RegExp(pattern, "iu").test(visibleText)), folded = query("details", card);
  if (folded && needsFolded !== folded.classList.contains("searched")) folded.open = folded.classList.toggle("searched");
}

function showCards() {
  const searchText = query("#search").value.trim();
  const patterns = searchText.normalize("NFC").split(/[\s,"]+/).filter(Boolean).map(makePattern);
  const tests = patterns.map((pattern) => new RegExp(pattern, "iu"));
  const number = searchText.match(/^(?:cluster\s*|#)?(\d+)$/i)?.[1];
  const rank = (card) => (getCluster(card) === +number ? -1 : tests.length && rankCard(card, tests));
  const ranks = new Map(currentCards().map((card) => [card, rank(card)]));
  const matching = currentCards().filter((card) => ranks.get(card) < Infinity).sort((a, b) => ranks.get(a) - ranks.get(b));
  const shown = showsEveryCard ? matching : matching.slice(0, FIRST_CARDS), list = query(`.cards[data-level="${state.level}"]`);
  for (const card of currentCards()) card.hidden = true;
  shown.forEach((card, place) => {
    card.hidden = false;
    if (list.children[place] !== card) list.children[place].before(card); // a card that is moved loses the focus
  });
  for (const card of currentCards()) if (!card.hidden || query(".match", card)) markMatches(card, card.hidden ? [] : patterns);
  const count = matching.length
    ? `${matching.length.toLocaleString("en")} of ${formatCount(currentCards().length, "cluster")} ${matching.length > 1 ? "match" : "matches"}.`
    : `No cluster matches “${searchText}”. Each word must be in a cluster's name, traits or typical rows.`;
  query("#matches").textContent = patterns.length ? count : "";
  query("#more").hidden = shown.length === matching.length;
  query("#more").textContent = `Show all ${formatCount(matching.length, "cluster")}`;
}

listeners.push(showCards);
query("#search").oninput = showCards;
query("#more").onclick = () => {
  showsEveryCard = true;
  showCards();
  query("button", query(`.cards[data-level="${state.level}"]`).children[FIRST_CARDS]).focus({ preventScroll: true });
};

