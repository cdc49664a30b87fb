const BOX = { width: 210, height: 26, across: 226, down: 40 };
const graph = { boxes: [], figure: null, most: 0 };

function drawMemory() {
  const plot = byId("memory"), shown = views().filter((view) => view.arena);
  byId("memory-part").hidden = !shown.length;
  plot.replaceChildren();
  const most = Math.max(1, ...shown.map((view) => view.arena[0])), y = (size) => 370 - (320 * size) / most;
  for (const share of [0, 0.5, 1]) {
    add(plot, "line", "", { class: "grid", x1: 80, x2: 690, y1: y(share * most), y2: y(share * most) });
    add(plot, "text", bytes(share * most), { x: 72, y: y(share * most) + 4, "text-anchor": "end" });
  }
  shown.forEach((view, number) => {
    const live = view.layers.filter((layer) => "live_bytes" in layer), step = 610 / Math.max(1, live.length), color = `var(--c${number})`;
    const path = live.map((layer, place) => `V${y(layer.live_bytes).toFixed(1)}H${(80 + (place + 1) * step).toFixed(1)}`).join("");
    add(plot, "path", "", { d: `M80 370${path}V370`, fill: color, "fill-opacity": 0.22, stroke: color });
    const peak = live.reduce((best, layer) => (layer.live_bytes > best.live_bytes ? layer : best), live[0]);
    const words = `${shown.length > 1 ? "AB"[number] + ": " : ""}arena ${bytes(view.arena[0])}, or ${bytes(view.arena[1])} with overwriting`;
    add(plot, "text", words + (peak?.live_bytes ? `. Most is live in ${peak.name.slice(-36)}` : ""), { x: 690, y: 14 + 18 * number, "text-anchor": "end", style: `fill: ${color}` });
  });
  add(plot, "text", "Activations that are live, from the first layer to the last", { x: 385, y: 392, "text-anchor": "middle" });
}

// Place each layer one row below its lowest input, in the free column nearest to its first input.
function layOutGraph() {
  const layers = views()[0].layers.filter((layer) => layer.reads), taken = [];
  byId("graph-part").hidden = !layers.length;
  graph.figure = ["ms", "estimated_ms", "macc"].find((key) => layers.some((layer) => layer[key]));
  graph.most = layers.reduce((most, layer) => Math.max(most, layer[graph.figure] ?? 0), 0);
  graph.boxes = [];
  let columns = 1;
  for (const layer of layers) {
    const sources = layer.reads.map((place) => graph.boxes[place]).filter(Boolean);
    const row = sources.reduce((lowest, box) => Math.max(lowest, box.row + 1), 0), used = (taken[row] ??= new Set());
    let column = sources.reduce((least, box) => Math.min(least, box.column), sources[0]?.column ?? 0);
    if (used.has(column)) column = used.size;
    while (used.has(column)) column++;
    used.add(column);
    columns = Math.max(columns, column + 1);
    graph.boxes.push({ layer, sources, row, column, x: 70 + column * BOX.across, y: 12 + row * BOX.down });
  }
  Object.assign(byId("graph-extent").style, { width: `${90 + columns * BOX.across}px`, minWidth: "100%", height: `${12 + taken.length * BOX.down}px` });
  const shade = { ms: "measured time", estimated_ms: "estimated time", macc: "MACC" }[graph.figure] ?? "nothing";
  byId("graph-key").textContent = `${sides.length > 1 ? "Of A. " : ""}Shaded by ${shade}.${layers.some((layer) => layer.device === "dla") ? " A green edge marks the DLA." : ""}`;
}

function drawGraph() {
  const frame = byId("graph"), canvas = frame.querySelector("canvas"), pen = canvas.getContext("2d");
  const style = getComputedStyle(frame), color = (name) => style.getPropertyValue(`--${name}`);
  const { clientWidth: width, clientHeight: height, scrollLeft: left, scrollTop: top } = frame;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(-left, -top);
  Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle", strokeStyle: color("faint") });
  pen.beginPath();
  for (const box of graph.boxes) {
    for (const source of box.sources.filter((each) => each.y < top + height && box.y > top)) {
      const isSkip = box.row > source.row + 1 && box.column === source.column, middle = BOX.height / 2;
      pen.moveTo(...(isSkip ? [source.x, source.y + middle] : [source.x + BOX.width / 2, source.y + BOX.height]));
      if (isSkip) pen.bezierCurveTo(source.x - 24, source.y + middle, box.x - 24, box.y + middle, box.x, box.y + middle);
      else pen.lineTo(box.x + BOX.width / 2, box.y);
    }
  }
  pen.stroke();
  for (const { layer, x, y } of graph.boxes.filter((box) => box.y > top - BOX.height && box.y < top + height && box.x > left - BOX.width && box.x < left + width)) {
    const value = layer[graph.figure] ?? 0, words = graph.figure === "macc" || layer[graph.figure] == null ? "" : digits(value);
    pen.beginPath();
    pen.roundRect(x, y, BOX.width, BOX.height, 5);
    for (const [fill, alpha] of [["panel", 1], ["c1", (0.62 * value) / (graph.most || 1)]]) {
      Object.assign(pen, { fillStyle: color(fill), globalAlpha: alpha });
      pen.fill();
    }
    const edge = layer === state.picked ? "c0" : layer.device === "dla" ? "good" : "line";
    Object.assign(pen, { globalAlpha: 1, strokeStyle: color(edge), lineWidth: edge === "line" ? 1 : 2, fillStyle: color("ink"), textAlign: "left" });
    pen.stroke();
    pen.fillText(layer.name.length > 22 ? `…${layer.name.slice(-21)}` : layer.name, x + 7, y + BOX.height / 2, BOX.width - 58);
    pen.textAlign = "right";
    pen.fillText(words, x + BOX.width - 6, y + BOX.height / 2);
  }
}

function pickInGraph(event) {
  const frame = byId("graph"), bounds = frame.getBoundingClientRect();
  const x = event.clientX - bounds.left + frame.scrollLeft, y = event.clientY - bounds.top + frame.scrollTop;
  const layer = graph.boxes.find((box) => x >= box.x && x <= box.x + BOX.width && y >= box.y && y <= box.y + BOX.height)?.layer;
  const place = table.rows.findIndex((row) => row[0] === layer);
  if (place >= 0) byId("scroller").scrollTop = (place - 5) * ROW;
  pick(layer ?? null);
}
