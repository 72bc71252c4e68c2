// A card matches if each word that is sought begins some word of its own text.
const FIRST_CARDS = 12;
const UNSPACED = /^[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}]/u;
let showsEveryCard = false;

function patternOf(word) {
  const start = /^[\p{L}\p{N}]/u.test(word) && !UNSPACED.test(word) ? "(?<![\\p{L}\\p{M}\\p{N}])" : "";
  return start + word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/(?<=.)-(?=.)/gu, "[- ]");
}

// Infinity if it does not match. Otherwise lower is better: a name beats a trait, which beats an example.
function rankOf(card, tests) {
  const texts = all(".own", card).map((part) => part.textContent);
  const places = tests.map((test) => texts.findIndex((text) => test.test(text)));
  return places.includes(-1) ? Infinity : places.reduce((sum, place) => sum + place, 0);
}

function markMatches(card, patterns) {
  const any = patterns.length && new RegExp(`(${patterns.join("|")})`, "iu");
  for (const part of all(".own", card)) {
    const pieces = any ? part.textContent.split(any) : [part.textContent];
    part.replaceChildren(...pieces.map((text, i) => (i % 2 ? make("mark", { className: "match", textContent: text }) : text)));
  }
  // Folded rows are opened if a word is found nowhere else.
  const inSight = all(".own:not(details *)", card).map((part) => part.textContent).join("\n");
  const needsFolded = patterns.some((pattern) => !new RegExp(pattern, "iu").test(inSight)), folded = one("details", card);
  if (folded && needsFolded !== folded.classList.contains("searched")) folded.open = folded.classList.toggle("searched");
}

function showCards() {
  const sought = one("#search").value.trim();
  const patterns = sought.normalize("NFC").split(/[\s,"]+/).filter(Boolean).map(patternOf);
  const tests = patterns.map((pattern) => new RegExp(pattern, "iu"));
  const ranks = new Map(cards().map((card) => [card, tests.length && rankOf(card, tests)]));
  const found = cards().filter((card) => ranks.get(card) < Infinity).sort((a, b) => ranks.get(a) - ranks.get(b));
  const shown = showsEveryCard ? found : found.slice(0, FIRST_CARDS), list = one(`.cards[data-level="${state.level}"]`);
  for (const card of cards()) card.hidden = true;
  shown.forEach((card, place) => {
    card.hidden = false;
    if (list.children[place] !== card) list.children[place].before(card); // a card that is moved loses the focus
  });
  for (const card of cards()) if (!card.hidden || one(".match", card)) markMatches(card, card.hidden ? [] : patterns);
  const count = found.length
    ? `${found.length.toLocaleString("en")} of ${counted(cards().length, "cluster")} ${found.length > 1 ? "match" : "matches"}.`
    : `No cluster matches “${sought}”. Each word must be in a cluster's name, traits or typical rows.`;
  one("#matches").textContent = patterns.length ? count : "";
  one("#more").hidden = shown.length === found.length;
  one("#more").textContent = `Show all ${counted(found.length, "cluster")}`;
}

followers.push(showCards);
one("#search").oninput = showCards;
one("#more").onclick = () => {
  showsEveryCard = true;
  showCards();
  one("button", one(`.cards[data-level="${state.level}"]`).children[FIRST_CARDS]).focus({ preventScroll: true });
};

