// Moving between the table's lines, and the detail that opens under one of them.
const PAGE_OF_LINES = 10;
const KEY_STEPS = {
  ArrowDown: 1,
  ArrowUp: -1,
  PageDown: PAGE_OF_LINES,
  PageUp: -PAGE_OF_LINES,
  End: Infinity,
  Home: -Infinity,
};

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
  const line = +body.dataset.line;
  const next = stepFrom(table.shown, line, event.key);
  if (event.key === "Escape") openLine(null);
  else if (next === undefined) return;
  event.preventDefault();
  focusLine(next ?? line);
}

// Return the line to which a key moves, or undefined for any other key.
function stepFrom(lines, line, key) {
  const step = KEY_STEPS[key];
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
  const body = table.bodies.get(line);
  body.classList.add("open");
  body.querySelector("button").setAttribute("aria-expanded", "true");
  const detail = add(addWideCell(body, "opened"), "div", "", { class: "detail" });
  table.sides.forEach((rows, side) => {
    if ("name" in rows[line]) describeRow(add(detail, "div"), side, line);
  });
}

function describeRow(parent, side, line) {
  const rows = table.sides[side];
  const row = rows[line];
  if (table.sides.length > 1) add(parent, "h3", sideName(side) + row.name);
  const facts = add(parent, "dl", "", { class: "facts" });
  function addFact(label, text) {
    add(facts, "dt", label);
    add(facts, "dd", text);
  }

  if (row.inputs?.length) add(facts, "dt", "Inputs");
  for (const [source, shape] of row.inputs ?? []) {
    if (typeof source === "string") add(facts, "dd", `${shape} from the model's input "${source}"`);
    else addLink(add(facts, "dd", `${shape} from `), rows, source);
  }
  const readers = table.lines.filter((other) => rows[other].inputs?.some(([source]) => source === line));
  if (readers.length) add(facts, "dt", "Read by");
  for (const reader of readers) addLink(add(facts, "dd"), rows, reader);

  addFact("Nodes", row.nodes.join(", ") || "none: this work is not in the model's graph");
  for (const column of table.columns) {
    const isOwn = column.side === side || column.is_shared;
    if (!isOwn || column.values[line] === null) continue;
    addFact(column.label, column.key === "type" ? row.type : column.texts[line]); // The column abbreviates the type.
  }
  if ("live" in row) addFact("Live memory", bytes(row.live));
}

function addLink(parent, rows, line) {
  const { name, nodes } = rows[line];
  const brief = nodes.length > 1 && name.includes(" + ") ? `${nodes[0]} and ${nodes.length - 1} more` : name;
  add(parent, "button", `#${line} ${brief}`, { type: "button" }).addEventListener("click", () => goToLine(line));
}
