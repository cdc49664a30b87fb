// The layer table. A line is an index into each column's values, and into each side's rows: see layer_table.py.
const FILTERS = ["step", "device", "precision"];
const LINES_AT_ONCE = 300; // More are drawn on scrolling, so that thousands of layers open quickly.
let table;

const rowsOn = (line) => table.sides.map((side) => side[line]).filter((row) => "name" in row);
const nameOn = (line) => rowsOn(line)[0].name;
const columnsOf = (key) => table.columns.filter((column) => column.key === key);
const sideName = (side) => (table.sides.length > 1 ? `${"AB"[side]}: ` : "");
// Searches ignore case, and the spaces around the "+" between fused nodes.
const searchable = (text) => text.toLowerCase().replace(/\s*\+\s*/g, "+");

function loadTable(data) {
  const lines = [...data.csv.keys()];
  table = { ...data, lines, order: null, open: null };
  for (const column of table.columns) {
    column.most = largest(columnsOf(column.key).flatMap((peer) => numbersOf(peer, lines)));
    column.texts = lines.map((line) => cellText(column, line));
  }
  const visible = (line) => [nameOn(line), ...remarks(line), ...table.columns.map((column) => column.texts[line])];
  const inDetail = (line) => rowsOn(line).flatMap((row) => [row.type ?? "", ...row.nodes]);
  table.visibleText = lines.map((line) => searchable(visible(line).join("\n")));
  table.detailText = lines.map((line) => searchable(inDetail(line).join("\n")));
  FILTERS.forEach(fillFilter);
  drawHeader();
  selectLines();
}

// Return the choices of a filter that a line matches. A fused row may have several, as in "fp32+int8".
function choicesOn(line, key) {
  const values = columnsOf(key).flatMap((column) => column.values[line] ?? []);
  return key === "step" ? values : values.flatMap((value) => value.split("+"));
}

function fillFilter(key) {
  const select = byId(key);
  const kept = select.value;
  const choices = new Set(table.lines.flatMap((line) => choicesOn(line, key)));
  select.replaceChildren();
  add(select, "option", `Any ${key}`, { value: "" });
  select.hidden = choices.size < 2;
  for (const value of select.hidden ? [] : choices) add(select, "option", value, { value, selected: value === kept });
}

// Return the text under a line: what B's row covers if that differs from A's, and the reasons of each.
function remarks(line) {
  const found = new Set();
  const [a, b] = rowsOn(line);
  if (b && (a.name !== b.name || String(a.nodes) !== String(b.nodes))) {
    found.add(`B covers other nodes: ${a.name === b.name ? b.nodes.join(" + ") : b.name}`);
  }
  const reasons = table.sides.map((side) => side[line].reasons ?? []);
  const isShared = (reason) => reasons.every((list) => list.includes(reason));
  reasons.forEach((list, side) => {
    for (const reason of list) found.add(isShared(reason) ? reason : sideName(side) + reason);
  });
  return [...found];
}

function drawHeader() {
  byId("layers").tHead.replaceChildren();
  const titles = add(byId("layers").tHead, "tr");
  function addTitle(column, style, firstSign) {
    sortButton(add(titles, "th", "", { scope: "col", class: style }), column.title, firstSign, (sign) => {
      table.order = { column, sign };
      selectLines();
    });
  }
  const names = table.lines.map(nameOn);
  addTitle({ title: "#", kind: "count", values: table.lines }, "number place", 1);
  addTitle({ title: "Layer", kind: "text", values: names }, "name", 1);
  table.columns.forEach((column, index) => addTitle(column, cellClass(column, index), column.kind === "text" ? 1 : -1));
  byId("column-rules").textContent = columnRules(longest(names));
}

function isShown(line) {
  const passes = (key) => !byId(key).value || choicesOn(line, key).includes(byId(key).value);
  const matches = (word) => table.visibleText[line].includes(word) || table.detailText[line].includes(word);
  return FILTERS.every(passes) && table.words.every(matches);
}

// Lines without a value come last, in either direction.
function sortLines(lines, { column, sign }) {
  const isText = column.kind === "text";
  const isAbsent = (line) => typeof column.values[line] !== (isText ? "string" : "number");
  const compare = isText ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  lines.sort((a, b) => {
    if (isAbsent(a) || isAbsent(b)) return isAbsent(a) - isAbsent(b);
    return sign * compare(column.values[a], column.values[b]);
  });
}

// Apply the search, the filters and the order, and draw the table from its top.
function selectLines() {
  table.words = searchable(byId("search").value).split(/\s+/).filter(Boolean);
  table.shown = table.lines.filter(isShown);
  if (table.order) sortLines(table.shown, table.order);
  drawTotals();
  for (const body of [...byId("layers").tBodies]) body.remove();
  table.bodies = new Map();
  byId("scroller").scrollTop = 0;
  drawLines(LINES_AT_ONCE);
  table.bodies.get(table.shown[0])?.querySelector("button").setAttribute("tabindex", 0);
}

function drawTotals() {
  const [shown, all] = [whole(table.shown.length), whole(table.lines.length)];
  const terms = FILTERS.map((key) => byId(key).value).filter(Boolean);
  if (table.words.length) terms.unshift(`"${byId("search").value.trim()}"`);
  const matching = `${shown} of ${all} rows match ${terms.join(" and ")}. The totals are of these rows.`;
  byId("shown").textContent = terms.length ? matching : `All ${all} rows`;

  byId("layers").tFoot.replaceChildren();
  const totals = add(byId("layers").tFoot, "tr");
  add(totals, "th", terms.length ? `Total of ${shown} shown` : "Total", { scope: "row", colspan: 2 });
  table.columns.forEach((column, index) => {
    add(totals, "td", totalText(column, table.shown), { class: cellClass(column, index) });
  });
}

// Draw the shown lines up to this count.
function drawLines(count) {
  table.shown.slice(table.bodies.size, count).forEach(drawLine);
}

// Each line is a tbody, which also holds its remarks and its detail.
function drawLine(line) {
  const body = byId("layers").insertBefore(document.createElement("tbody"), byId("layers").tFoot);
  body.dataset.line = line;
  table.bodies.set(line, body);
  const cells = add(body, "tr", "", { class: "line" });
  add(cells, "td", line, { class: "number faint" });
  const name = add(cells, "th", "", { scope: "row", class: "name" });
  addBreakable(add(name, "button", "", { type: "button", tabindex: -1, "aria-expanded": "false" }), nameOn(line));
  table.columns.forEach((column, index) => {
    drawCell(add(cells, "td", "", { class: cellClass(column, index) }), column, line);
  });
  const matchesUnseen = table.words.some((word) => !table.visibleText[line].includes(word));
  const unseen = matchesUnseen ? rowsOn(line).map((row) => `${row.type ?? "Nodes"}: ${row.nodes.join(", ")}`) : [];
  for (const text of new Set([...remarks(line), ...unseen])) addWideCell(body, "remark").textContent = text;
  if (line === table.open) drawDetail(line);
}

function drawCell(cell, column, line) {
  const value = column.values[line];
  addBreakable(cell, column.texts[line]);
  cell.classList.toggle("dla", column.key === "device" && value === "DLA");
  if (typeof value === "number" && value && !["share", "params"].includes(column.key)) {
    cell.classList.add("bar");
    cell.style.setProperty("--share", `${(100 * value) / column.most}%`);
  }
}

// Let a long name wrap after a separator, rather than within a word.
function addBreakable(parent, text) {
  const [first, ...others] = text.split(/(?<=\S[/_+])/);
  parent.append(first);
  for (const part of others) parent.append(document.createElement("wbr"), part);
}

function addWideCell(body, style) {
  const row = add(body, "tr", "", { class: style });
  add(row, "td");
  return add(row, "td", "", { colspan: table.columns.length + 1 });
}

function drawNearTheEnd() {
  const { scrollTop, scrollHeight, clientHeight } = byId("scroller");
  if (scrollHeight - scrollTop < 3 * clientHeight) drawLines(table.bodies.size + LINES_AT_ONCE);
}
