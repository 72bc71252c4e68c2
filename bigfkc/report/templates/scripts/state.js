// The page's state is a level and a chosen cluster. The address stores it, and every part of the page follows it.
// The data's own text reaches the page only as text nodes, form values and fillText, so it stays text.
"use strict";
const query = (selector, root = document) => root.querySelector(selector);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const data = JSON.parse(query("#data").textContent);
const state = { level: data.opening, chosen: null };
const listeners = []; // called after each change of the state

const currentLevel = () => data.levels[state.level];
// Return the cluster at the current level that contains a cluster of the finest partition.
const getParent = (finest) => currentLevel().parents[finest];
const isFaded = (cluster) => state.chosen !== null && state.chosen !== cluster;
const getCluster = (part) => +part.dataset.cluster;
// Each level's cards, largest first. A search reorders the cards on the page, but not these lists.
const cardsByLevel = Object.fromEntries(queryAll(".cards").map((list) => [list.dataset.level, queryAll(".card", list)]));
const currentCards = () => cardsByLevel[state.level];

// Change the state and redraw the page, but leave the address alone.
function show(changes) {
  Object.assign(state, changes);
  for (const listener of listeners) listener();
}

function navigate(changes) {
  show(changes);
  history.replaceState(null, "", `#level=${state.level}${state.chosen === null ? "" : `&cluster=${state.chosen}`}`);
}

// Return the state that the address asks for, without any level or cluster that the page lacks.
function readAddress() {
  const params = new URLSearchParams(location.hash.slice(1));
  if (!Object.hasOwn(data.levels, params.get("level"))) return { level: data.opening, chosen: null };
  const card = cardsByLevel[params.get("level")].find((each) => each.dataset.cluster === params.get("cluster"));
  return { level: +params.get("level"), chosen: card ? getCluster(card) : null };
}

listeners.push(() => {
  query("h1").textContent = currentLevel().title;
  query("#summary").textContent = currentLevel().summary;
  for (const part of queryAll("[data-level]")) part.hidden = +part.dataset.level !== state.level;
  for (const button of queryAll("[data-switch]:not(.link)")) button.ariaPressed = +button.dataset.switch === state.level;
  for (const node of queryAll("[data-in]")) node.ariaPressed = +node.dataset.in === state.level && getCluster(node) === state.chosen;
  for (const button of queryAll(".legend button")) button.ariaPressed = getCluster(button.closest("tr")) === state.chosen;
  for (const part of queryAll(".legend tr, svg g")) part.classList.toggle("faded", isFaded(getCluster(part)));
  const card = currentCards().find((each) => !isFaded(getCluster(each)))?.cloneNode(true);
  if (!card) return;
  card.hidden = false;
  query(".field", card)?.remove();
  query("#chosen")?.replaceChildren(card);
  query("#chosen")?.classList.toggle("picked", state.chosen !== null);
});

