// Canvases that zoom and pan by mouse, touch and keyboard, and leave the page its scrolling.
const MAX_ZOOM = 200, MAX_FRAMING_ZOOM = 6;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOM_KEYS = { "+": 1.6, "=": 1.6, "-": 0.625, 0: 0, Home: 0 };
const views = [];

// A view is the visible part of a picture, and several canvases may share it.
// `find` returns a cluster's position and extent in the picture, from 0 to 1, or null.
function createView(section, stretch, find) {
  const view = { section, stretch, x: 0.5, y: 0.5, zoom: 1, paints: [] };
  view.set = (x, y, zoom) => {
    view.zoom = Math.min(MAX_ZOOM, Math.max(1, zoom));
    [view.x, view.y] = [x, y].map((value) => Math.min(1 - 0.5 / view.zoom, Math.max(0.5 / view.zoom, value)));
    for (const paint of view.paints) paint();
  };
  view.frame = (cluster) => {
    const target = find(cluster);
    view.set(target?.x ?? 0.5, target?.y ?? 0.5, target ? Math.min(MAX_FRAMING_ZOOM, 0.3 / target.extent) : 1);
    return Boolean(target);
  };
  views.push(view);
  return view;
}

// Choose a cluster, bring it into every view, and return the first view that has any of its rows.
function frameCluster(changes) {
  navigate(changes);
  const framed = views.filter((view) => view.frame(state.chosen));
  if (!framed.length) query("#chosen")?.prepend(createElement("p", { textContent: "None of its rows is among those that are drawn." }));
  return framed.find((view) => view.section === "#scene") ?? framed[0];
}

function showTip(hit, x, y) {
  const tip = query("#tip");
  tip.hidden = !hit;
  if (!hit) return;
  tip.textContent = [`${hit.cluster}: ${currentLevel().names[hit.cluster]}`, ...hit.lines].filter(Boolean).join("\n");
  const below = y + 16 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(8, Math.min(x + 14, document.documentElement.clientWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${below ? y + 16 : y - 16 - tip.offsetHeight}px`;
}

// Show a picture of `width` by `height` on a canvas. `find` returns what lies within some reach of a position.
function attachViewer(id, width, height, view, { draw, find }) {
  const canvas = query(`#${id} canvas`), pressed = new Map();
  let travel = 0;
  const measureFrame = () => {
    const [w, h] = [canvas.clientWidth, canvas.clientHeight];
    const fit = Math.min(w / width, h / height);
    const [sx, sy] = (view.stretch ? [w / width, h / height] : [fit, fit]).map((scale) => scale * view.zoom);
    return { w, h, sx, sy, left: w / 2 - sx * width * view.x, top: h / 2 - sy * height * view.y };
  };
  const paint = () => {
    const frame = measureFrame(), context = canvas.getContext("2d");
    [canvas.width, canvas.height] = [frame.w * devicePixelRatio, frame.h * devicePixelRatio];
    canvas.classList.toggle("zoomed", view.zoom > 1);
    context.scale(devicePixelRatio, devicePixelRatio);
    draw(context, frame);
  };
  // Zoom by `factor`, and bring the picture's point that is under `from` to `to`.
  const zoomAndPan = (factor, from, to = from) => {
    const frame = measureFrame(), growth = Math.min(MAX_ZOOM, Math.max(1, view.zoom * factor)) / view.zoom;
    const shift = (axis, size) => from[axis] - size / 2 - (to[axis] - size / 2) / growth;
    view.set(view.x + shift(0, frame.w) / frame.sx / width, view.y + shift(1, frame.h) / frame.sy / height, view.zoom * growth);
  };
  const middle = () => [canvas.clientWidth / 2, canvas.clientHeight / 2];
  const locateEvent = ({ clientX, clientY }) => {
    const box = canvas.getBoundingClientRect();
    return [clientX - box.left, clientY - box.top];
  };
  const findAtPointer = (event) => find(...locateEvent(event), measureFrame(), event.pointerType === "touch" ? 26 : 14);
  const measurePointers = () => {
    const [a, b = a] = pressed.values();
    return { centre: [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2], span: Math.hypot(a[0] - b[0], a[1] - b[1]) || 1 };
  };

  // A trackpad's pinch arrives as the wheel with Ctrl.
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomAndPan(Math.exp(-0.01 * Math.max(-25, Math.min(25, event.deltaY))), locateEvent(event));
  }, { passive: false });
  // One finger scrolls the page until the picture is zoomed. Two never do.
  canvas.addEventListener("touchmove", (event) => {
    if (event.touches.length > 1 && event.cancelable) event.preventDefault();
  }, { passive: false });
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    travel = pressed.size ? Infinity : 0;
    pressed.set(event.pointerId, locateEvent(event));
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (!pressed.has(event.pointerId)) return showTip(findAtPointer(event), event.clientX, event.clientY);
    const before = measurePointers(), after = pressed.set(event.pointerId, locateEvent(event)) && measurePointers();
    travel += Math.hypot(...before.centre.map((value, axis) => value - after.centre[axis]));
    showTip(null);
    zoomAndPan(after.span / before.span, before.centre, after.centre);
  };
  canvas.onpointerup = (event) => {
    if (!pressed.delete(event.pointerId) || travel > 8) return;
    const hit = findAtPointer(event);
    navigate({ chosen: hit?.cluster ?? null });
    showTip(hit, event.clientX, event.clientY);
  };
  canvas.onpointercancel = (event) => pressed.delete(event.pointerId);
  canvas.onpointerleave = (event) => event.pointerType === "touch" || showTip(null); // a lifted finger leaves too
  canvas.onkeydown = (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key, step = { n: 1, Enter: 1, p: -1 }[key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key in ZOOM_KEYS) zoomAndPan(ZOOM_KEYS[key], middle());
    else if (key in ARROWS && view.zoom > 1) zoomAndPan(1, middle().map((value, axis) => value + 60 * ARROWS[key][axis]), middle());
    else if (key === "Escape") navigate({ chosen: null });
    else if (step) {
      const order = currentCards().map(getCluster), place = state.chosen === null ? Math.min(0, -step) : order.indexOf(state.chosen);
      frameCluster({ chosen: order.at((place + step) % order.length) });
    } else return;
    event.preventDefault();
    const box = canvas.getBoundingClientRect();
    showTip(step && { cluster: state.chosen, lines: [] }, box.left, box.top);
  };
  canvas.onblur = () => showTip(null);
  for (const button of queryAll(`#${id} [data-zoom]`)) button.onclick = () => zoomAndPan(+button.dataset.zoom, middle());
  view.paints.push(paint);
  listeners.push(paint);
  new ResizeObserver(paint).observe(canvas);
}

addEventListener("scroll", () => showTip(null));

