// The scene draws a grid's pixels, coloured by cluster and by certainty.
const parseColour = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const mixColours = (from, to, share) => from.map((value, i) => value + share * (to[i] - value));

async function inflate(text) {
  const packed = new Blob([Uint8Array.from(atob(text), (character) => character.charCodeAt(0))]);
  return new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

async function startScene({ width, height, ...packed }) {
  const clusters = new Uint16Array(await inflate(packed.clusters)); // 0 for a skipped pixel
  const certainties = {};
  for (const [level, text] of Object.entries(packed.certainties)) certainties[level] = new Uint8Array(await inflate(text));
  // At a finer level, a cluster that has a certainty is one of the fitted ones.
  const getCertainty = (i, cluster) =>
    currentLevel().hasCertainty[cluster] ? (certainties[state.level] ?? certainties[data.fitted])?.[i] : undefined;

  const view = createView("#scene", width > 4 * height || height > 4 * width, (cluster) => {
    let [left, right, top, bottom] = [width, -1, height, -1];
    clusters.forEach((finest, i) => {
      if (!finest || getParent(finest - 1) !== cluster) return;
      const [column, row] = [i % width, Math.floor(i / width)];
      [left, right, top, bottom] = [Math.min(left, column), Math.max(right, column + 1), Math.min(top, row), row + 1];
    });
    const extent = Math.max((right - left) / width, (bottom - top) / height);
    return right < 0 ? null : { x: (left + right) / 2 / width, y: (top + bottom) / 2 / height, extent };
  });

  // `shader` gives the function from a pixel and its cluster to a colour.
  function addLayer(id, shader) {
    const picture = createElement("canvas", { width, height });
    let drawnFor;
    query(`#${id} canvas`).style.aspectRatio = `${width} / ${height}`;
    attachViewer(id, width, height, view, {
      draw(context, frame) {
        if (drawnFor !== (drawnFor = `${state.level} ${state.chosen}`)) {
          const image = new ImageData(width, height), shade = shader();
          clusters.forEach((finest, i) => {
            if (!finest) return;
            image.data.set(shade(i, getParent(finest - 1)), 4 * i);
            image.data[4 * i + 3] = isFaded(getParent(finest - 1)) ? 30 : 255;
          });
          picture.getContext("2d").putImageData(image, 0, 0);
        }
        context.imageSmoothingEnabled = frame.sx < 1;
        context.drawImage(picture, frame.left, frame.top, frame.sx * width, frame.sy * height);
      },
      find(px, py, frame) {
        const [column, row] = [(px - frame.left) / frame.sx, (py - frame.top) / frame.sy].map(Math.floor), i = row * width + column;
        if (column < 0 || column >= width || !clusters[i]) return null;
        const cluster = getParent(clusters[i] - 1), certainty = getCertainty(i, cluster);
        return { cluster, lines: [certainty !== undefined && `membership about ${certainty}%`] };
      },
    });
  }

  addLayer("labels", () => {
    const colours = currentLevel().colours.map(parseColour);
    return (i, cluster) => colours[cluster];
  });
  const [dark, middle, light, unknown] = ["#2d0f4b", "#d2503c", "#faf3d7", "#c3cad3"].map(parseColour);
  const ramp = Array.from({ length: 101 }, (_, percent) => {
    const along = Math.max(0, (percent - 30) / 35);
    return along < 1 ? mixColours(dark, middle, along) : mixColours(middle, light, along - 1);
  });
  if (query("#certainty")) addLayer("certainty", () => (i, cluster) => ramp[getCertainty(i, cluster)] ?? unknown);
}

