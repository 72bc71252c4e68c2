// The map draws the sampled rows as points, with their clusters' names.
function startMap({ x, y, rows, clusters, certainties, texts }) {
  const toCanvas = (i, frame) => [frame.left + frame.sx * x[i], frame.top + frame.sy * (data.side - y[i])];
  const getCertainty = (i) => (currentLevel().hasCertainty[getParent(clusters[i])] ? certainties[state.level][i] : null);
  const anchorsByLevel = {};
  let labels = []; // the names as last drawn

  // For each cluster, largest first, return its point nearest the median (the middle of a ring would be empty),
  // and how far most of its points lie from that one.
  function findAnchors() {
    const members = currentLevel().names.map(() => []);
    clusters.forEach((finest, i) => members[getParent(finest)].push(i));
    const quantile = (values, share) => values.sort((a, b) => a - b)[Math.floor(share * values.length)];
    return new Map(members.filter((group) => group.length).sort((a, b) => b.length - a.length).map((group) => {
      const [mx, my] = [x, y].map((axis) => quantile(group.map((i) => axis[i]), 0.5));
      const gap = (i) => Math.hypot(x[i] - mx, y[i] - my);
      const point = group.reduce((best, i) => (gap(i) < gap(best) ? i : best));
      const reach = quantile(group.map((i) => Math.hypot(x[i] - x[point], y[i] - y[point])), 0.9);
      return [getParent(clusters[point]), { point, reach }];
    }));
  }
  const currentAnchors = () => (anchorsByLevel[state.level] ??= findAnchors());

  const view = createView("#map", true, (cluster) => {
    const { point, reach } = currentAnchors().get(cluster) ?? {};
    return point === undefined ? null : { x: x[point] / data.side, y: 1 - y[point] / data.side, extent: 2 * reach / data.side };
  });

  // Names go beside their clusters for as long as there is room, so more of them appear as the map is zoomed.
  function drawNames(context, frame) {
    const crowded = currentAnchors().size > (frame.w * frame.h * view.zoom) / 17000 && state.chosen === null, room = crowded ? 14 : 2;
    Object.assign(context, { font: `${crowded ? 11 : 12.5}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });
    labels = [];
    for (const [cluster, { point }] of currentAnchors()) {
      const [px, py] = toCanvas(point, frame);
      if (isFaded(cluster) || px < 0 || px > frame.w || py < 0 || py > frame.h) continue;
      const parts = currentLevel().names[cluster].split(", "), two = parts.slice(0, 2).join(", ");
      const text = (crowded ? "" : `${cluster}  `) + (two.length < 24 ? two : parts[0].replace(/(?<=^.{36}).+/su, "…"));
      const half = context.measureText(text).width / 2 + 5, lx = Math.min(frame.w - half, Math.max(half, px));
      const isApart = (ly, other) => Math.abs(other.x - lx) > half + other.half + room || Math.abs(other.y - ly) > 18 + room;
      const isFree = (ly) => ly > 9 && labels.every((other) => isApart(ly, other));
      const ly = (crowded ? [py - 17] : [py - 20, py + 20, py]).find(isFree);
      if (ly === undefined) continue;
      labels.push({ cluster, x: lx, y: ly, half });
      context.beginPath();
      context.roundRect(lx - half, ly - 9, 2 * half, 18, 5);
      Object.assign(context, { fillStyle: "#ffffffdd", strokeStyle: currentLevel().colours[cluster] });
      context.fill();
      context.stroke();
      context.fillStyle = "#1f2733";
      context.fillText(text, lx, ly + 1);
    }
  }

  attachViewer("points", data.side, data.side, view, {
    draw(context, frame) {
      const radius = Math.min(6, Math.max(1.5, Math.sqrt((frame.w * frame.h) / x.length) / 6) * view.zoom ** 0.3);
      for (let i = x.length - 1; i >= 0; i--) {
        const cluster = getParent(clusters[i]);
        context.globalAlpha = isFaded(cluster) ? 0.1 : 0.25 + 0.0065 * (getCertainty(i) ?? 80);
        context.fillStyle = currentLevel().colours[cluster];
        context.beginPath();
        context.arc(...toCanvas(i, frame), radius, 0, 7);
        context.fill();
      }
      context.globalAlpha = 1;
      drawNames(context, frame);
    },
    // A name covers whatever points lie under it.
    find(px, py, frame, reach) {
      const label = labels.find((each) => Math.abs(each.x - px) <= each.half && Math.abs(each.y - py) <= 9);
      if (label) return { cluster: label.cluster, lines: [] };
      let [i, nearest] = [-1, reach];
      x.forEach((_, each) => {
        const [ex, ey] = toCanvas(each, frame), gap = Math.hypot(ex - px, ey - py);
        if (gap < nearest) [i, nearest] = [each, gap];
      });
      if (i < 0) return null;
      const facts = [rows && `row ${rows[i].toLocaleString("en")}`, getCertainty(i) !== null && `membership ${getCertainty(i)}%`];
      return { cluster: getParent(clusters[i]), lines: [texts?.[i], facts.filter(Boolean).join(" · ")] };
    },
  });
}

