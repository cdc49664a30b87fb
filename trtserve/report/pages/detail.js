// Moving between the table's lines, and the detail that opens under one of them.
const PAGE_OF_LINES = 10;

function clickInTable(event) {
  const isSelectingText = event.detail && String(getSelection());
  if (event.target.closest(".line") && !isSelectingText) {
    const line = +event.target.closest("tbody").dataset.line;
    openLine(line === table.open ? null : line);
    focusLine(line);
  }
}

function keyInTable(event) {
  const body = event.target.closest("tbody");
  if (!body || event.altKey || event.ctrlKey || event.metaKey) return;
  const line = +body.dataset.line, next = stepFrom(table.shown, line, event.key);
  if (event.key === "Escape") openLine(null);
  else if (next === undefined) return;
  event.preventDefault();
  focusLine(next ?? line);
}

// Return the line to which a key moves, or undefined for any other key.
function stepFrom(lines, line, key) {
  const step = { ArrowDown: 1, ArrowUp: -1, PageDown: PAGE_OF_LINES, PageUp: -PAGE_OF_LINES, End: Infinity, Home: -Infinity }[key];
  return step && lines[Math.max(0, Math.min(lines.length - 1, lines.indexOf(line) + step))];
}

// The lines of the table are one stop for the Tab key, as are the boxes of the graph.
function moveFocus(container, element) {
  container.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
  element.setAttribute("tabindex", 0);
  element.focus();
}

function focusLine(line) {
  drawLines(table.shown.indexOf(line) + PAGE_OF_LINES);
  moveFocus(byId("layers"), table.bodies.get(line).querySelector("button"));
  table.bodies.get(line).scrollIntoView({ block: "nearest" });
}

// Open a line that the filter may hide, as from the graph or from a neighbor.
function goToLine(line) {
  if (!table.shown.includes(line)) {
    for (const id of ["search", ...FILTERS]) byId(id).value = "";
    selectLines();
  }
  openLine(line);
  focusLine(line);
}

function openLine(line) {
  const previous = table.bodies.get(table.open);
  previous?.querySelector(".opened").remove();
  previous?.classList.remove("open");
  previous?.querySelector("button").setAttribute("aria-expanded", "false");
  table.open = line;
  if (table.bodies.has(line)) drawDetail(line);
  markInGraph(line);
}

function drawDetail(line) {
  const body = table.bodies.get(line), detail = add(addWideCell(body, "opened"), "div", "", { class: "detail" });
  body.classList.add("open");
  body.querySelector("button").setAttribute("aria-expanded", "true");
  table.sides.forEach((rows, side) => {
    if (!("name" in rows[line])) return;
    const row = rows[line], part = add(detail, "div");
    if (table.sides.length > 1) add(part, "h3", sideName(side) + row.name);
    const facts = add(part, "dl", "", { class: "facts" });
    const fact = (label, texts) => texts.map((text, index) => (index || add(facts, "dt", label), add(facts, "dd", text)));
    const link = (parent, target) => {
      if (typeof target === "string") return parent.append(`the input ${target}`);
      add(parent, "button", `#${target} ${briefName(rows[target])}`, { type: "button" }).addEventListener("click", () => goToLine(target));
    };
    const inputs = row.inputs ?? [], readers = table.lines.filter((other) => rows[other].inputs?.some(([source]) => source === line));
    fact("Inputs", inputs.map(([, shape]) => `${shape} from `)).forEach((item, index) => link(item, inputs[index][0]));
    fact("Read by", readers.map(() => "")).forEach((item, index) => link(item, readers[index]));
    fact("Nodes", [row.nodes.join(", ") || "none: this work is not in the model's graph"]);
    for (const column of table.columns) {
      const isOwn = column.side === side || column.is_shared;
      if (isOwn && column.values[line] !== null) fact(column.label, [column.key === "type" ? row.type ?? column.texts[line] : column.texts[line]]);
    }
    if ("live" in row) fact("Live memory", [bytes(row.live)]);
  });
}
