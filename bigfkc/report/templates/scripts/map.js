// The sampled rows as points, with their clusters' names.
function startMap({ x, y, rows, clusters, certainties, texts }) {
  const place = (i, f) => [f.left + f.sx * x[i], f.top + f.sy * (data.side - y[i])];
  const certaintyOf = (i) => (level().hasCertainty[clusterOf(clusters[i])] ? certainties[state.level][i] : null);
  const anchorsByLevel = {};
  let labels = []; // the names as last drawn

  // For each cluster, largest first, its point nearest the median (the middle of a ring would be empty),
  // and how far most of its points lie from that one.
  function findAnchors() {
    const members = level().names.map(() => []);
    clusters.forEach((finest, i) => members[clusterOf(finest)].push(i));
    const quantile = (values, share) => values.sort((a, b) => a - b)[Math.floor(share * values.length)];
    return new Map(members.filter((own) => own.length).sort((a, b) => b.length - a.length).map((own) => {
      const [mx, my] = [x, y].map((axis) => quantile(own.map((i) => axis[i]), 0.5));
      const gap = (i) => Math.hypot(x[i] - mx, y[i] - my);
      const point = own.reduce((best, i) => (gap(i) < gap(best) ? i : best));
      const reach = quantile(own.map((i) => Math.hypot(x[i] - x[point], y[i] - y[point])), 0.9);
      return [clusterOf(clusters[point]), { point, reach }];
    }));
  }
  const anchors = () => (anchorsByLevel[state.level] ??= findAnchors());

  const view = newView("#map", true, (cluster) => {
    const { point, reach } = anchors().get(cluster) ?? {};
    return point === undefined ? null : { x: x[point] / data.side, y: 1 - y[point] / data.side, extent: 2 * reach / data.side };
  });

  // Names go beside their clusters for as long as there is room, so more of them appear as the map is zoomed.
  function drawNames(context, f) {
    const crowded = anchors().size > (f.w * f.h * view.zoom) / 17000 && state.chosen === null, room = crowded ? 14 : 2;
    Object.assign(context, { font: `${crowded ? 11 : 12.5}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });
    labels = [];
    for (const [cluster, { point }] of anchors()) {
      const [px, py] = place(point, f);
      if (isFaded(cluster) || px < 0 || px > f.w || py < 0 || py > f.h) continue;
      const parts = level().names[cluster].split(", "), two = parts.slice(0, 2).join(", ");
      const text = (crowded ? "" : `${cluster}  `) + (two.length < 24 ? two : parts[0].replace(/(?<=^.{36}).+/su, "…"));
      const half = context.measureText(text).width / 2 + 5, lx = Math.min(f.w - half, Math.max(half, px));
      const isApart = (ly, other) => Math.abs(other.x - lx) > half + other.half + room || Math.abs(other.y - ly) > 18 + room;
      const isFree = (ly) => ly > 9 && labels.every((other) => isApart(ly, other));
      const ly = (crowded ? [py - 17] : [py - 20, py + 20, py]).find(isFree);
      if (ly === undefined) continue;
      labels.push({ cluster, x: lx, y: ly, half });
      context.beginPath();
      context.roundRect(lx - half, ly - 9, 2 * half, 18, 5);
      Object.assign(context, { fillStyle: "#ffffffdd", strokeStyle: level().colours[cluster] });
      context.fill();
      context.stroke();
      context.fillStyle = "#1f2733";
      context.fillText(text, lx, ly + 1);
    }
  }

  viewer("points", data.side, data.side, view, {
    draw(context, f) {
      const radius = Math.min(6, Math.max(1.5, Math.sqrt((f.w * f.h) / x.length) / 6) * view.zoom ** 0.3);
      for (let i = x.length - 1; i >= 0; i--) {
        const cluster = clusterOf(clusters[i]);
        context.globalAlpha = isFaded(cluster) ? 0.1 : 0.25 + 0.0065 * (certaintyOf(i) ?? 80);
        context.fillStyle = level().colours[cluster];
        context.beginPath();
        context.arc(...place(i, f), radius, 0, 7);
        context.fill();
      }
      context.globalAlpha = 1;
      drawNames(context, f);
    },
    // A name covers whatever points lie under it.
    find(px, py, f, reach) {
      const label = labels.find((each) => Math.abs(each.x - px) <= each.half && Math.abs(each.y - py) <= 9);
      if (label) return { cluster: label.cluster, lines: [] };
      let [i, nearest] = [-1, reach];
      x.forEach((_, each) => {
        const [ex, ey] = place(each, f), gap = Math.hypot(ex - px, ey - py);
        if (gap < nearest) [i, nearest] = [each, gap];
      });
      if (i < 0) return null;
      const facts = [rows && `row ${rows[i].toLocaleString("en")}`, certaintyOf(i) !== null && `membership ${certaintyOf(i)}%`];
      return { cluster: clusterOf(clusters[i]), lines: [texts?.[i], facts.filter(Boolean).join(" · ")] };
    },
  });
}

