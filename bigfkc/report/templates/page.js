// The data's own text reaches the page only through textContent and fillText, so it stays text.
"use strict";
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const data = JSON.parse(one("#data").textContent);
const state = { level: data.level, chosen: null, everyCard: false };
const FIRST_CARDS = 12;
const painters = [];

const clusterOf = (finest) => data.parents[state.level][finest];
const nameOf = (cluster) => data.clusters[state.level][cluster][0];
const colourOf = (cluster) => data.clusters[state.level][cluster][1];
const isFaded = (cluster) => state.chosen !== null && state.chosen !== cluster;
const rgb = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const mixed = (from, to, share) => from.map((value, i) => value + share * (to[i] - value));
const cards = () => all(`.cards[data-level="${state.level}"] .card`);

function show(changes) {
  Object.assign(state, changes);
  for (const part of all("[data-level]")) part.hidden = +part.dataset.level !== state.level;
  for (const button of all("[data-switch]")) button.setAttribute("aria-pressed", +button.dataset.switch === state.level);
  for (const part of all(".legend tr, svg g")) part.classList.toggle("faded", isFaded(+part.dataset.cluster));
  showCards();
  const card = cards().find((each) => state.chosen === null || +each.dataset.cluster === state.chosen);
  one("#chosen")?.replaceChildren(Object.assign(card.cloneNode(true), { hidden: false }));
  for (const paint of painters) paint();
}

function showCards() {
  const sought = one("#search").value.trim().toLowerCase();
  const found = cards().filter((card) => card.textContent.toLowerCase().includes(sought));
  const named = (card) => card.firstElementChild.textContent.toLowerCase().includes(sought);
  const ranked = [...found.filter(named), ...found.filter((card) => !named(card))];
  const shown = new Set(state.everyCard ? ranked : ranked.slice(0, FIRST_CARDS));
  for (const card of cards()) {
    card.hidden = !shown.has(card);
    card.style.order = named(card) ? 0 : 1;
  }
  one("#search").hidden = !sought && state.level <= FIRST_CARDS;
  one("#more").hidden = shown.size === found.length;
  one("#more").textContent = `Show all ${found.length.toLocaleString("en")} clusters`;
}

// A canvas that zooms and pans over a picture of `width` by `height`. Those with one `view` move together.
function viewer(id, width, height, view, { draw, find }) {
  const canvas = one(`#${id} canvas`), tip = one("#tip");
  let pressed = null;
  const frame = () => {
    const [w, h] = [canvas.clientWidth, canvas.clientHeight];
    const fit = Math.min(w / width, h / height);
    const [sx, sy] = (view.stretch ? [w / width, h / height] : [fit, fit]).map((scale) => scale * view.zoom);
    return { w, h, sx, sy, left: w / 2 - sx * width * view.x, top: h / 2 - sy * height * view.y };
  };
  const paint = () => {
    const f = frame(), context = canvas.getContext("2d");
    [canvas.width, canvas.height] = [f.w * devicePixelRatio, f.h * devicePixelRatio];
    context.scale(devicePixelRatio, devicePixelRatio);
    draw(context, f);
  };
  const move = (dx, dy) => {
    const f = frame(), edge = 0.5 / view.zoom, within = (value) => Math.min(1 - edge, Math.max(edge, value));
    [view.x, view.y] = [within(view.x + dx / f.sx / width), within(view.y + dy / f.sy / height)];
    for (const each of view.paints) each();
  };
  const zoom = (factor, dx = 0, dy = 0) => {
    const before = view.zoom;
    view.zoom = Math.min(200, Math.max(1, before * factor));
    move(dx * (view.zoom / before - 1), dy * (view.zoom / before - 1));
  };
  const under = (event) => find(event.offsetX, event.offsetY, frame());

  canvas.addEventListener("wheel", (event) => {
    if (view.zoom === 1 && event.deltaY > 0) return; // there is nothing more to show, so the page scrolls on
    event.preventDefault();
    zoom(event.deltaY < 0 ? 1.25 : 0.8, event.offsetX - canvas.clientWidth / 2, event.offsetY - canvas.clientHeight / 2);
  }, { passive: false });
  canvas.onpointerdown = (event) => {
    pressed = { x: event.clientX, y: event.clientY, travel: 0 };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const found = pressed ? null : under(event);
    tip.hidden = !found;
    if (pressed) {
      const [dx, dy] = [pressed.x - event.clientX, pressed.y - event.clientY];
      pressed = { x: event.clientX, y: event.clientY, travel: pressed.travel + Math.hypot(dx, dy) };
      move(dx, dy);
    } else if (found) {
      tip.textContent = [`${found.cluster}: ${nameOf(found.cluster)}`, ...found.lines].filter(Boolean).join("\n");
      tip.style.left = `${Math.min(event.clientX + 14, innerWidth - 360)}px`;
      tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
    }
  };
  canvas.onpointerup = (event) => {
    if (pressed?.travel < 4) choose(under(event)?.cluster ?? null);
    pressed = null;
  };
  canvas.onpointerleave = canvas.onpointercancel = () => ([tip.hidden, pressed] = [true, null]);
  for (const button of all(`#${id} [data-zoom]`)) button.onclick = () => zoom(+button.dataset.zoom);
  view.paints.push(paint);
  painters.push(paint);
}

const newView = (more) => ({ x: 0.5, y: 0.5, zoom: 1, paints: [], ...more });
const choose = (cluster) => show({ chosen: cluster === state.chosen ? null : cluster });

function startMap({ x, y, rows, clusters, certainties, texts }) {
  const place = (i, f) => [f.left + f.sx * x[i], f.top + f.sy * (data.side - y[i])];
  const anchorsByLevel = {}, view = newView({ stretch: true });

  // For each cluster, largest first, its point nearest the median: the middle of a ring would be empty.
  function anchors() {
    const members = data.clusters[state.level].map(() => []);
    clusters.forEach((finest, i) => members[clusterOf(finest)].push(i));
    return members.filter((own) => own.length).sort((a, b) => b.length - a.length).map((own) => {
      const [mx, my] = [x, y].map((axis) => own.map((i) => axis[i]).sort((a, b) => a - b)[own.length >> 1]);
      const gap = (i) => Math.hypot(x[i] - mx, y[i] - my);
      return own.reduce((best, i) => (gap(i) < gap(best) ? i : best));
    });
  }

  // Names go beside their clusters for as long as there is room, so more of them appear as the map is zoomed.
  function drawNames(context, f) {
    const taken = [], crowded = state.level > 30 * view.zoom && state.chosen === null;
    Object.assign(context, { font: `${crowded ? 11 : 12.5}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });
    for (const i of (anchorsByLevel[state.level] ??= anchors())) {
      const cluster = clusterOf(clusters[i]), [px, py] = place(i, f);
      if (isFaded(cluster) || px < 0 || px > f.w || py < 0 || py > f.h) continue;
      const parts = nameOf(cluster).split(", "), two = parts.slice(0, 2).join(", ");
      const text = (crowded ? "" : `${cluster}  `) + (two.length < 24 ? two : parts[0].replace(/(?<=^.{36}).+/su, "…"));
      const half = context.measureText(text).width / 2 + 5, at = Math.min(f.w - half, Math.max(half, px));
      const room = crowded ? 14 : 2;
      const isFree = (ty) => ty > 9 && taken.every(([ox, oy, other]) => Math.abs(ox - at) > half + other + room || Math.abs(oy - ty) > 18 + room);
      const ty = (crowded ? [py - 17] : [py - 20, py + 20, py]).find(isFree);
      if (ty === undefined) continue;
      taken.push([at, ty, half]);
      context.beginPath();
      context.roundRect(at - half, ty - 9, 2 * half, 18, 5);
      Object.assign(context, { fillStyle: "#ffffffdd", strokeStyle: colourOf(cluster) });
      context.fill();
      context.stroke();
      context.fillStyle = "#1f2733";
      context.fillText(text, at, ty + 1);
    }
  }

  viewer("points", data.side, data.side, view, {
    draw(context, f) {
      const radius = Math.min(6, Math.max(2.2, 110 / Math.sqrt(x.length)) * view.zoom ** 0.3);
      for (let i = x.length - 1; i >= 0; i--) {
        const cluster = clusterOf(clusters[i]);
        context.globalAlpha = isFaded(cluster) ? 0.1 : 0.25 + 0.0065 * certainties[i];
        context.fillStyle = colourOf(cluster);
        context.beginPath();
        context.arc(...place(i, f), radius, 0, 7);
        context.fill();
      }
      context.globalAlpha = 1;
      drawNames(context, f);
    },
    find(px, py, f) {
      let [i, nearest] = [-1, 14];
      x.forEach((_, each) => {
        const [ex, ey] = place(each, f), gap = Math.hypot(ex - px, ey - py);
        if (gap < nearest) [i, nearest] = [each, gap];
      });
      if (i < 0) return null;
      const row = rows ? `row ${rows[i].toLocaleString("en")} · ` : "";
      return { cluster: clusterOf(clusters[i]), lines: [texts?.[i], `${row}largest membership ${certainties[i]}%`] };
    },
  });
}

async function inflated(text) {
  const packed = new Blob([Uint8Array.from(atob(text), (character) => character.charCodeAt(0))]);
  return new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

async function startScene({ width, height, ...packed }) {
  const clusters = new Uint16Array(await inflated(packed.clusters)); // 0 for a skipped pixel
  const certainties = packed.certainties && new Uint8Array(await inflated(packed.certainties));
  const view = newView({ stretch: width > 4 * height || height > 4 * width });

  // `shader` gives the function from a pixel and its cluster to a colour.
  function layer(id, shader) {
    const picture = Object.assign(document.createElement("canvas"), { width, height });
    let drawnFor;
    one(`#${id} canvas`).style.aspectRatio = `${width} / ${height}`;
    viewer(id, width, height, view, {
      draw(context, f) {
        if (drawnFor !== (drawnFor = `${state.level} ${state.chosen}`)) {
          const image = new ImageData(width, height), shade = shader();
          clusters.forEach((finest, i) => {
            if (!finest) return;
            image.data.set(shade(i, clusterOf(finest - 1)), 4 * i);
            image.data[4 * i + 3] = isFaded(clusterOf(finest - 1)) ? 30 : 255;
          });
          picture.getContext("2d").putImageData(image, 0, 0);
        }
        context.imageSmoothingEnabled = f.sx < 1;
        context.drawImage(picture, f.left, f.top, f.sx * width, f.sy * height);
      },
      find(px, py, f) {
        const [column, row] = [(px - f.left) / f.sx, (py - f.top) / f.sy].map(Math.floor), i = row * width + column;
        if (column < 0 || column >= width || !clusters[i]) return null;
        return { cluster: clusterOf(clusters[i] - 1), lines: [certainties && `largest membership about ${certainties[i]}%`] };
      },
    });
  }

  layer("labels", () => {
    const colours = data.clusters[state.level].map(([, colour]) => rgb(colour));
    return (i, cluster) => colours[cluster];
  });
  const [dark, middle, light] = ["#2d0f4b", "#d2503c", "#faf3d7"].map(rgb);
  const ramp = Array.from({ length: 101 }, (_, percent) => {
    const along = Math.max(0, (percent - 30) / 35);
    return along < 1 ? mixed(dark, middle, along) : mixed(middle, light, along - 1);
  });
  if (certainties) layer("certainty", () => (i) => ramp[certainties[i]]);
  show({});
}

document.onclick = ({ target }) => {
  const button = target.closest("[data-switch]"), part = target.closest("[data-cluster]");
  if (button) show({ level: +button.dataset.switch, chosen: null });
  else if (part?.dataset.in) show({ level: +part.dataset.in, chosen: +part.dataset.cluster });
  else if (target.matches("button.dot")) show({ chosen: +part.dataset.cluster });
  else if (part && !part.matches(".card")) choose(+part.dataset.cluster);
  if (part?.dataset.in || target.matches("button.dot")) (one("#scene") ?? one("#map"))?.scrollIntoView();
};
one("#search").oninput = showCards;
one("#more").onclick = () => show({ everyCard: true });
onresize = () => painters.forEach((paint) => paint());
if (data.points) startMap(data.points);
if (data.pixels) startScene(data.pixels);
show({});
