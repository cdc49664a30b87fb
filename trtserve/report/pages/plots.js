// The plot of memory and the graph. Both are drawn in pixels, so that their text keeps its size in any window.
const BOX = { width: 236, height: 26, across: 252, down: 40, labelWidth: 180 };
const MEMORY = { height: 320, left: 72, top: 26, bottom: 278 };
const UNITS = ["bytes", "KiB", "MiB", "GiB"];
let boxes = new Map(); // By line.

// Write a size in the unit that suits `scale`.
function bytes(size, scale = size) {
  const power = unitPower(scale);
  return `${+(size / 1024 ** power).toFixed(1)} ${UNITS[power]}`;
}

function unitPower(size) {
  return Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(size, 1)) / 10));
}

function drawMemory() {
  const series = table.sides.map((rows) => table.lines.filter((line) => "live" in rows[line]));
  byId("memory-part").hidden = series.some((lines) => !lines.length);
  if (byId("memory-part").hidden) return;
  const plot = byId("memory");
  const width = byId("memory-part").clientWidth;
  const { x, y } = drawMemoryAxes(plot, width);
  const areas = add(plot, "g"); // Labels are added later, so they cover these.
  const caption = ["The activations that are live in each row, counted from the graph."];
  series.forEach((lines, side) => {
    const rows = table.sides[side];
    const color = `var(--c${side})`;
    const steps = lines.map((line, index) => `V${y(rows[line].live)}H${x(lines[index + 1] ?? line + 1)}`);
    const outline = `M${x(lines[0])} ${y(0)}${steps.join("")}V${y(0)}`;
    add(areas, "path", "", { d: outline, fill: color, stroke: color, "stroke-dasharray": side ? "4 2" : null });

    const peak = lines.reduce((best, line) => (rows[line].live > rows[best].live ? line : best));
    const [cx, cy] = [x(peak + 0.5), y(rows[peak].live)];
    const isLeft = cx < width / 2;
    const place = { x: cx + (isLeft ? 8 : -8), y: cy + (side ? 16 : -6), "text-anchor": isLeft ? "start" : "end" };
    add(plot, "circle", "", { cx, cy, r: 4, fill: color });
    add(plot, "text", `${sideName(side)}${bytes(rows[peak].live)} at #${peak}`, { ...place, style: `fill: ${color}` });
    caption.push(`The peak${series.length > 1 ? ` of ${"AB"[side]}` : ""} is in ${rows[peak].name}.`);
  });
  byId("memory-key").textContent = caption.join(" ");
}

// Empty the plot and draw its axes. Return the functions that place a line and a size in it.
function drawMemoryAxes(plot, width) {
  const { height, left, top, bottom } = MEMORY;
  const right = width - 16;
  const count = table.lines.length;
  const most = largest(table.sides.flat().map((row) => row.live ?? 0));
  const unit = 1024 ** unitPower(most);
  const sizes = ticks(most / unit).map((each) => each * unit);
  const x = (line) => left + ((right - left) * line) / count;
  const y = (size) => bottom - ((bottom - top) * size) / sizes.at(-1);
  resetPlot(plot, width, height);
  for (const size of sizes) {
    add(plot, "line", "", { class: "grid", x1: left, x2: right, y1: y(size), y2: y(size) });
    add(plot, "text", size ? bytes(size, most) : "0", { x: left - 6, y: y(size) + 4, "text-anchor": "end" });
  }
  for (const line of ticks(count).filter((each) => Number.isInteger(each) && each < count)) {
    add(plot, "text", whole(line), { x: x(line + 0.5), y: bottom + 17, "text-anchor": "middle" });
  }
  add(plot, "text", "Row (#)", { x: (left + right) / 2, y: height - 6, "text-anchor": "middle" });
  return { x, y };
}

// Place each row one level below its lowest input, in the free column nearest to its first input.
function layOutGraph(rows) {
  const placed = new Map();
  const taken = []; // The columns that are used, by level.
  for (const line of table.lines.filter((each) => rows[each].inputs)) {
    const sources = rows[line].inputs.map(([source]) => placed.get(source)).filter(Boolean);
    const level = largest(sources.map((box) => box.level + 1));
    const used = (taken[level] ??= new Set());
    let column = sources.reduce((least, box) => Math.min(least, box.column), sources[0]?.column ?? 0);
    if (used.has(column)) column = used.size;
    while (used.has(column)) column++;
    used.add(column);
    placed.set(line, { sources, level, column, x: 30 + column * BOX.across, y: 12 + level * BOX.down });
  }
  return placed;
}

// An edge that would pass behind the boxes of its column curves around their left.
function edge(source, box) {
  if (box.level > source.level + 1 && box.column === source.column) {
    const [start, end] = [source.y + BOX.height / 2, box.y + BOX.height / 2];
    return `M${box.x} ${start}C${box.x - 24} ${start} ${box.x - 24} ${end} ${box.x} ${end}`;
  }
  return `M${source.x + BOX.width / 2} ${source.y + BOX.height}L${box.x + BOX.width / 2} ${box.y}`;
}

function drawGraph() {
  const rows = table.sides[0];
  boxes = layOutGraph(rows);
  byId("graph-part").hidden = !boxes.size;
  const plot = byId("graph").firstElementChild;
  const all = [...boxes.values()];
  const width = largest(all.map((box) => box.x)) + BOX.width + 12;
  const height = largest(all.map((box) => box.y)) + BOX.height + 12;
  resetPlot(plot, width, height);
  add(plot, "path", "", { d: all.flatMap((box) => box.sources.map((source) => edge(source, box))).join("") });
  for (const [line, box] of boxes) box.element = drawBox(plot, box, line);
  all[0]?.element.setAttribute("tabindex", 0);

  const figure = (columnsOf("ms").length ? "the measured time" : "MACC") + (table.sides.length > 1 ? " in A" : "");
  const dla = rows.some((row) => row.device === "dla") ? " A green edge marks the DLA." : "";
  byId("graph-key").textContent = `Each box has its row's share of ${figure}.${dla} Pick one to open its row.`;
}

function drawBox(plot, { x, y }, line) {
  const { name, label, device } = table.sides[0][line];
  const [shares] = columnsOf("share");
  const shade = Math.round((45 * (+shares.values[line] || 0)) / (shares.most || 1));
  const asButton = { role: "button", tabindex: -1, "data-line": line };
  const box = add(plot, "g", "", { ...asButton, transform: `translate(${x} ${y})`, class: device === "dla" && "dla" });
  add(box, "title", `#${line} ${name}`);
  add(box, "rect", "", { width: BOX.width, height: BOX.height, rx: 5, style: `--share: ${shade}%` });
  // A label in wide letters, such as Chinese ones, is narrowed so that it does not cover the share.
  const narrowed = textWidth(label) > BOX.labelWidth && {
    textLength: BOX.labelWidth,
    lengthAdjust: "spacingAndGlyphs",
  };
  add(box, "text", label, { x: 7, y: 17, ...narrowed });
  add(box, "text", shares.texts[line], { x: BOX.width - 6, y: 17, "text-anchor": "end" });
  return box;
}

function markInGraph(line) {
  const frame = byId("graph");
  const box = boxes.get(line);
  frame.querySelector(".open")?.classList.remove("open");
  box?.element.classList.add("open");
  if (box) frame.scrollTo(box.x + (BOX.width - frame.clientWidth) / 2, box.y - frame.clientHeight / 2);
}

function pickInGraph(event) {
  const line = event.target.closest("g")?.dataset.line;
  if (line) goToLine(+line);
}

function keyInGraph(event) {
  const next = stepFrom([...boxes.keys()], +event.target.dataset.line, event.key);
  if (event.key === "Enter" || event.key === " ") pickInGraph(event);
  else if (next === undefined) return;
  else moveFocus(byId("graph"), boxes.get(next).element);
  event.preventDefault();
}
