// The level and the chosen cluster, which the address keeps and every part of the page follows.
// The data's own text reaches the page only as text nodes, form values and fillText, so it stays text.
"use strict";
const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const data = JSON.parse(one("#data").textContent);
const state = { level: data.opening, chosen: null };
const followers = []; // called after each change of the state

const level = () => data.levels[state.level];
const clusterOf = (finest) => level().parents[finest];
const isFaded = (cluster) => state.chosen !== null && state.chosen !== cluster;
const numberOf = (part) => +part.dataset.cluster;
// By level, largest first. A search reorders the page's cards, but not these.
const cardsByLevel = Object.fromEntries(all(".cards").map((list) => [list.dataset.level, all(".card", list)]));
const cards = () => cardsByLevel[state.level];

function show(changes) {
  Object.assign(state, changes);
  for (const follow of followers) follow();
}

function go(changes) {
  show(changes);
  history.replaceState(null, "", `#level=${state.level}${state.chosen === null ? "" : `&cluster=${state.chosen}`}`);
}

// What the address asks for, as far as the page has it.
function addressed() {
  const asked = new URLSearchParams(location.hash.slice(1));
  if (!Object.hasOwn(data.levels, asked.get("level"))) return { level: data.opening, chosen: null };
  const card = cardsByLevel[asked.get("level")].find((each) => each.dataset.cluster === asked.get("cluster"));
  return { level: +asked.get("level"), chosen: card ? numberOf(card) : null };
}

followers.push(() => {
  one("h1").textContent = level().title;
  one("#summary").textContent = level().summary;
  for (const part of all("[data-level]")) part.hidden = +part.dataset.level !== state.level;
  for (const button of all("[data-switch]:not(.link)")) button.ariaPressed = +button.dataset.switch === state.level;
  for (const node of all("[data-in]")) node.ariaPressed = +node.dataset.in === state.level && numberOf(node) === state.chosen;
  for (const button of all(".legend button")) button.ariaPressed = numberOf(button.closest("tr")) === state.chosen;
  for (const part of all(".legend tr, svg g")) part.classList.toggle("faded", isFaded(numberOf(part)));
  const card = cards().find((each) => !isFaded(numberOf(each)))?.cloneNode(true);
  if (!card) return;
  card.hidden = false;
  one(".field", card)?.remove();
  one("#chosen")?.replaceChildren(card);
});

