// The plot of memory and the graph. Both are drawn in pixels, so that their text keeps its size in any window.
const BOX = { width: 236, height: 26, across: 252, down: 40 };
let boxes = new Map(); // By line.

function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${+(size / 1024 ** power).toFixed(1)} ${["bytes", "KiB", "MiB", "GiB"][power]}`;
}

function drawMemory() {
  const plot = byId("memory"), series = table.sides.map((rows) => table.lines.filter((line) => "live" in rows[line]));
  byId("memory-part").hidden = series.some((lines) => !lines.length);
  if (byId("memory-part").hidden) return;
  const width = byId("memory-part").clientWidth, height = 320, left = 72, right = width - 16, bottom = height - 42;
  plot.replaceChildren();
  for (const [name, value] of Object.entries({ width, height, viewBox: `0 0 ${width} ${height}` })) plot.setAttribute(name, value);
  const most = largest(table.sides.flat().map((row) => row.live ?? 0)), unit = 1024 ** Math.floor(Math.log2(Math.max(most, 1)) / 10);
  const sizes = ticks(most / unit).map((each) => each * unit);
  const x = (line) => left + ((right - left) * line) / table.lines.length, y = (size) => bottom - ((bottom - 26) * size) / sizes.at(-1);
  for (const size of sizes) {
    add(plot, "line", "", { class: "grid", x1: left, x2: right, y1: y(size), y2: y(size) });
    add(plot, "text", size ? `${+(size / unit).toFixed(1)} ${bytes(unit).slice(2)}` : "0", { x: left - 6, y: y(size) + 4, "text-anchor": "end" });
  }
  for (const line of ticks(table.lines.length).filter((each) => Number.isInteger(each) && each < table.lines.length)) {
    add(plot, "text", whole(line), { x: x(line + 0.5), y: bottom + 17, "text-anchor": "middle" });
  }
  add(plot, "text", "Row (#)", { x: (left + right) / 2, y: height - 6, "text-anchor": "middle" });
  const areas = add(plot, "g");
  const peaks = series.map((lines, side) => {
    const rows = table.sides[side], color = `var(--c${side})`, peak = lines.reduce((best, line) => (rows[line].live > rows[best].live ? line : best));
    const steps = lines.map((line, index) => `V${y(rows[line].live).toFixed(1)}H${x(lines[index + 1] ?? line + 1).toFixed(1)}`).join("");
    add(areas, "path", "", { d: `M${x(lines[0])} ${bottom}${steps}V${bottom}`, fill: color, "fill-opacity": 0.2, stroke: color, "stroke-dasharray": side ? "4 2" : null });
    add(plot, "circle", "", { cx: x(peak + 0.5), cy: y(rows[peak].live), r: 4, fill: color });
    const isLeft = x(peak) < width / 2, label = `${sideName(side)}${bytes(rows[peak].live)} at #${peak}`;
    add(plot, "text", label, { x: x(peak + 0.5) + (isLeft ? 8 : -8), y: y(rows[peak].live) + (side ? 16 : -6), "text-anchor": isLeft ? "start" : "end", style: `fill: ${color}` });
    return `The peak${series.length > 1 ? ` of ${"AB"[side]}` : ""} is in ${rows[peak].name}.`;
  });
  byId("memory-key").textContent = ["The activations that are live in each row, counted from the graph.", ...peaks].join(" ");
}

// Place each row one level below its lowest input, in the free column nearest to its first input.
function layOutGraph(rows) {
  const placed = new Map(), taken = [];
  for (const line of table.lines.filter((each) => rows[each].inputs)) {
    const sources = rows[line].inputs.map(([source]) => placed.get(source)).filter(Boolean);
    const level = largest(sources.map((box) => box.level + 1)), used = (taken[level] ??= new Set());
    let column = sources.reduce((least, box) => Math.min(least, box.column), sources[0]?.column ?? 0);
    if (used.has(column)) column = used.size;
    while (used.has(column)) column++;
    used.add(column);
    placed.set(line, { sources, level, column, x: 30 + column * BOX.across, y: 12 + level * BOX.down });
  }
  return placed;
}

function edge(source, box) {
  const middle = BOX.height / 2;
  if (box.level > source.level + 1 && box.column === source.column) {
    return `M${source.x} ${source.y + middle}C${source.x - 24} ${source.y + middle} ${box.x - 24} ${box.y + middle} ${box.x} ${box.y + middle}`;
  }
  return `M${source.x + BOX.width / 2} ${source.y + BOX.height}L${box.x + BOX.width / 2} ${box.y}`;
}

function drawGraph() {
  const rows = table.sides[0], plot = byId("graph").firstElementChild;
  boxes = layOutGraph(rows);
  byId("graph-part").hidden = !boxes.size;
  const all = [...boxes.values()], shares = table.columns.find((column) => column.key === "share" && !column.side);
  plot.replaceChildren();
  plot.setAttribute("width", largest(all.map((box) => box.x)) + BOX.width + 12);
  plot.setAttribute("height", largest(all.map((box) => box.y)) + BOX.height + 12);
  add(plot, "path", "", { d: all.flatMap((box) => box.sources.map((source) => edge(source, box))).join("") });
  for (const [line, box] of boxes) {
    const share = (+shares?.values[line] || 0) / (shares?.most || 1), words = shares?.texts[line] ?? "";
    box.element = add(plot, "g", "", { transform: `translate(${box.x} ${box.y})`, "data-line": line, role: "button", tabindex: box === all[0] ? 0 : -1, class: rows[line].device === "dla" && "dla" });
    add(box.element, "title", `#${line} ${rows[line].name}`);
    add(box.element, "rect", "", { width: BOX.width, height: BOX.height, rx: 5, style: `--share: ${Math.round(45 * share)}%` });
    add(box.element, "text", rows[line].label, { x: 7, y: 17 });
    add(box.element, "text", words, { x: BOX.width - 6, y: 17, "text-anchor": "end" });
  }
  const figure = table.columns.some((column) => column.key === "ms") ? "the measured time" : "MACC";
  const dla = rows.some((row) => row.device === "dla") ? " A green edge marks the DLA." : "";
  byId("graph-key").textContent = `Each box has its row's share of ${figure}${table.sides.length > 1 ? " in A" : ""}.${dla} Pick one to open its row.`;
}

function markInGraph(line) {
  const frame = byId("graph"), box = boxes.get(line);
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
