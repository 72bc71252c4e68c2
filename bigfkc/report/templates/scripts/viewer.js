// Canvases that zoom and pan by mouse, touch and keyboard, and leave the page its scrolling.
const MOST_ZOOM = 200, MOST_FRAMING_ZOOM = 6;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOM_KEYS = { "+": 1.6, "=": 1.6, "-": 0.625, 0: 0, Home: 0 };
const views = [];

// What some canvases show of one picture. `find` gives a cluster's place and extent in it, from 0 to 1, or null.
function newView(section, stretch, find) {
  const view = { section, stretch, x: 0.5, y: 0.5, zoom: 1, paints: [] };
  view.set = (x, y, zoom) => {
    view.zoom = Math.min(MOST_ZOOM, Math.max(1, zoom));
    [view.x, view.y] = [x, y].map((value) => Math.min(1 - 0.5 / view.zoom, Math.max(0.5 / view.zoom, value)));
    for (const paint of view.paints) paint();
  };
  view.frame = (cluster) => {
    const found = find(cluster);
    view.set(found?.x ?? 0.5, found?.y ?? 0.5, found ? Math.min(MOST_FRAMING_ZOOM, 0.3 / found.extent) : 1);
    return Boolean(found);
  };
  views.push(view);
  return view;
}

// Choose a cluster, bring it into every view, and return the first view that has any of its rows.
function frameCluster(changes) {
  go(changes);
  const holders = views.filter((view) => view.frame(state.chosen));
  if (!holders.length) one("#chosen")?.prepend(make("p", { textContent: "None of its rows is among those that are drawn." }));
  return holders.find((view) => view.section === "#scene") ?? holders[0];
}

function showTip(found, x, y) {
  const tip = one("#tip");
  tip.hidden = !found;
  if (!found) return;
  tip.textContent = [`${found.cluster}: ${level().names[found.cluster]}`, ...found.lines].filter(Boolean).join("\n");
  const below = y + 16 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(8, Math.min(x + 14, document.documentElement.clientWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${below ? y + 16 : y - 16 - tip.offsetHeight}px`;
}

// A canvas over a picture of `width` by `height`. `find` says what lies within some reach of a place on it.
function viewer(id, width, height, view, { draw, find }) {
  const canvas = one(`#${id} canvas`), pressed = new Map();
  let travel = 0;
  const frame = () => {
    const [w, h] = [canvas.clientWidth, canvas.clientHeight];
    const fit = Math.min(w / width, h / height);
    const [sx, sy] = (view.stretch ? [w / width, h / height] : [fit, fit]).map((scale) => scale * view.zoom);
    return { w, h, sx, sy, left: w / 2 - sx * width * view.x, top: h / 2 - sy * height * view.y };
  };
  const paint = () => {
    const f = frame(), context = canvas.getContext("2d");
    [canvas.width, canvas.height] = [f.w * devicePixelRatio, f.h * devicePixelRatio];
    canvas.classList.toggle("zoomed", view.zoom > 1);
    context.scale(devicePixelRatio, devicePixelRatio);
    draw(context, f);
  };
  // Zoom by `factor`, and bring the picture's point that is under `from` to `to`.
  const carry = (factor, from, to = from) => {
    const f = frame(), grown = Math.min(MOST_ZOOM, Math.max(1, view.zoom * factor)) / view.zoom;
    const shift = (axis, size) => from[axis] - size / 2 - (to[axis] - size / 2) / grown;
    view.set(view.x + shift(0, f.w) / f.sx / width, view.y + shift(1, f.h) / f.sy / height, view.zoom * grown);
  };
  const middle = () => [canvas.clientWidth / 2, canvas.clientHeight / 2];
  const placeOf = ({ clientX, clientY }) => {
    const box = canvas.getBoundingClientRect();
    return [clientX - box.left, clientY - box.top];
  };
  const under = (event) => find(...placeOf(event), frame(), event.pointerType === "touch" ? 26 : 14);
  const grip = () => {
    const [a, b = a] = pressed.values();
    return { centre: [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2], span: Math.hypot(a[0] - b[0], a[1] - b[1]) || 1 };
  };

  // A trackpad's pinch arrives as the wheel with Ctrl.
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    carry(Math.exp(-0.01 * Math.max(-25, Math.min(25, event.deltaY))), placeOf(event));
  }, { passive: false });
  // One finger scrolls the page until the picture is zoomed. Two never do.
  canvas.addEventListener("touchmove", (event) => {
    if (event.touches.length > 1 && event.cancelable) event.preventDefault();
  }, { passive: false });
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    travel = pressed.size ? Infinity : 0;
    pressed.set(event.pointerId, placeOf(event));
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (!pressed.has(event.pointerId)) return showTip(under(event), event.clientX, event.clientY);
    const before = grip(), after = pressed.set(event.pointerId, placeOf(event)) && grip();
    travel += Math.hypot(...before.centre.map((value, axis) => value - after.centre[axis]));
    showTip(null);
    carry(after.span / before.span, before.centre, after.centre);
  };
  canvas.onpointerup = (event) => {
    if (!pressed.delete(event.pointerId) || travel > 8) return;
    const found = under(event);
    go({ chosen: found?.cluster ?? null });
    showTip(found, event.clientX, event.clientY);
  };
  canvas.onpointercancel = (event) => pressed.delete(event.pointerId);
  canvas.onpointerleave = (event) => event.pointerType === "touch" || showTip(null); // a lifted finger leaves too
  canvas.onkeydown = (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key, turn = { n: 1, Enter: 1, p: -1 }[key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key in ZOOM_KEYS) carry(ZOOM_KEYS[key], middle());
    else if (key in ARROWS && view.zoom > 1) carry(1, middle().map((value, axis) => value + 60 * ARROWS[key][axis]), middle());
    else if (key === "Escape") go({ chosen: null });
    else if (turn) {
      const order = cards().map(numberOf), place = state.chosen === null ? Math.min(0, -turn) : order.indexOf(state.chosen);
      frameCluster({ chosen: order.at((place + turn) % order.length) });
    } else return;
    event.preventDefault();
    const box = canvas.getBoundingClientRect();
    showTip(turn && { cluster: state.chosen, lines: [] }, box.left, box.top);
  };
  canvas.onblur = () => showTip(null);
  for (const button of all(`#${id} [data-zoom]`)) button.onclick = () => carry(+button.dataset.zoom, middle());
  view.paints.push(paint);
  followers.push(paint);
  new ResizeObserver(paint).observe(canvas);
}

addEventListener("scroll", () => showTip(null));

