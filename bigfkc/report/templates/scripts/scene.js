// A grid's pixels, by cluster and by certainty.
const rgb = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const mixed = (from, to, share) => from.map((value, i) => value + share * (to[i] - value));

async function inflated(text) {
  const packed = new Blob([Uint8Array.from(atob(text), (character) => character.charCodeAt(0))]);
  return new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

async function startScene({ width, height, ...packed }) {
  const clusters = new Uint16Array(await inflated(packed.clusters)); // 0 for a skipped pixel
  const certainties = {};
  for (const [own, text] of Object.entries(packed.certainties)) certainties[own] = new Uint8Array(await inflated(text));
  // At a finer level, a cluster that has a certainty is one of the fitted ones.
  const certaintyOf = (i, cluster) =>
    level().hasCertainty[cluster] ? (certainties[state.level] ?? certainties[data.fitted])?.[i] : undefined;

  const view = newView("#scene", width > 4 * height || height > 4 * width, (cluster) => {
    let [left, right, top, bottom] = [width, -1, height, -1];
    clusters.forEach((finest, i) => {
      if (!finest || clusterOf(finest - 1) !== cluster) return;
      const [column, row] = [i % width, Math.floor(i / width)];
      [left, right, top, bottom] = [Math.min(left, column), Math.max(right, column + 1), Math.min(top, row), row + 1];
    });
    const extent = Math.max((right - left) / width, (bottom - top) / height);
    return right < 0 ? null : { x: (left + right) / 2 / width, y: (top + bottom) / 2 / height, extent };
  });

  // `shader` gives the function from a pixel and its cluster to a colour.
  function layer(id, shader) {
    const picture = make("canvas", { width, height });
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
        const cluster = clusterOf(clusters[i] - 1), certainty = certaintyOf(i, cluster);
        return { cluster, lines: [certainty !== undefined && `membership about ${certainty}%`] };
      },
    });
  }

  layer("labels", () => {
    const colours = level().colours.map(rgb);
    return (i, cluster) => colours[cluster];
  });
  const [dark, middle, light, unknown] = ["#2d0f4b", "#d2503c", "#faf3d7", "#c3cad3"].map(rgb);
  const ramp = Array.from({ length: 101 }, (_, percent) => {
    const along = Math.max(0, (percent - 30) / 35);
    return along < 1 ? mixed(dark, middle, along) : mixed(middle, light, along - 1);
  });
  if (one("#certainty")) layer("certainty", () => (i, cluster) => ramp[certaintyOf(i, cluster)] ?? unknown);
}

