// The layer table. A line is an index into each column's values, and into each side's rows: see layer_table.py.
const FILTERS = ["step", "device", "precision"];
const LINES_AT_ONCE = 300; // More are drawn on scrolling, so that thousands of layers open quickly.
const whole = (value) => value.toLocaleString("en");
// An exact tie rounds to even, as it does in the terminal. toFixed alone would round it up.
const fixed = (value, digits) => value.toFixed(digits + 40).match(/^(.*[02468])50{39}$/)?.[1] ?? value.toFixed(digits);
const FORMATS = {
  count: whole,
  ms: (ms) => fixed(ms, 3),
  estimate: (ms) => fixed(ms, 4),
  share: (value, column) => `${fixed(100 * (value / (column.total || 1)), 1)}%`,
  error: (error) => (error ? error.toPrecision(2) : "0"),
};
let table;

const numbersOf = (column, lines) => lines.map((line) => column.values[line]).filter((value) => typeof value === "number");
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const largest = (numbers) => numbers.reduce((most, each) => Math.max(most, each), 0);
const rowsOn = (line) => table.sides.map((side) => side[line]).filter((row) => "name" in row);
const briefName = (row) => (row.nodes.length > 1 && row.name.includes(" + ") ? `${row.nodes[0]} and ${row.nodes.length - 1} more` : row.name);
const sideName = (side) => (table.sides.length > 1 ? `${"AB"[side]}: ` : "");
// Searches ignore case, and the spaces around the "+" between fused nodes.
const searchable = (text) => text.toLowerCase().replace(/\s*\+\s*/g, "+");

function loadTable(data) {
  const lines = [...data.csv.keys()];
  table = { ...data, lines, order: null, open: null };
  for (const column of table.columns) {
    const peers = table.columns.filter((other) => other.key === column.key);
    column.most = largest(peers.flatMap((peer) => numbersOf(peer, lines)));
    column.texts = lines.map((line) => cellText(column, line));
  }
  table.visibleText = lines.map((line) => searchable([rowsOn(line)[0].name, ...remarks(line), ...table.columns.map((column) => column.texts[line])].join("\n")));
  table.detailText = lines.map((line) => searchable(rowsOn(line).flatMap((row) => [row.type ?? "", ...row.nodes]).join("\n")));
  for (const key of FILTERS) {
    const kept = byId(key).value, values = new Set(table.columns.filter((column) => column.key === key).flatMap((column) => column.values.flatMap((value) => choicesIn(key, value))));
    byId(key).replaceChildren();
    add(byId(key), "option", `Any ${key}`, { value: "" });
    for (const value of values) add(byId(key), "option", value, { selected: value === kept });
    byId(key).hidden = values.size < 2;
  }
  drawHeader();
  selectLines();
}

function choicesIn(key, value) {
  return value === null ? [] : key === "step" ? [value] : value.split("+");
}

function cellText(column, line) {
  const value = column.values[line], { within } = table.sides[column.side][line];
  if (value === null) return column.rank === 0 && column.kind !== "text" ? (within == null ? "-" : `in #${within}`) : "";
  return typeof value === "number" ? FORMATS[column.kind](value, column) : value;
}

// Return the text under a line: what B's row covers if that differs from A's, and the reasons of each.
function remarks(line) {
  const rows = table.sides.map((side) => side[line]), [a, b] = rows, reasons = rows.map((row) => row.reasons ?? []);
  const differs = a.name !== undefined && b?.name !== undefined && (a.name !== b.name || String(a.nodes) !== String(b.nodes));
  const isShared = (reason) => reasons.every((list) => list.includes(reason));
  return [...new Set([
    ...(differs ? [`B covers other nodes: ${a.name === b.name ? b.nodes.join(" + ") : b.name}`] : []),
    ...reasons.flatMap((list, side) => list.map((reason) => (isShared(reason) ? "" : sideName(side)) + reason)),
  ])];
}

function drawHeader() {
  const head = byId("layers").tHead;
  head.replaceChildren();
  const titles = add(head, "tr"), names = table.lines.map((line) => rowsOn(line)[0].name);
  const fixed = [{ title: "#", kind: "count", values: table.lines, style: "number place" }, { title: "Layer", kind: "text", values: names, style: "name" }];
  [...fixed, ...table.columns].forEach((column, index) => {
    const header = add(titles, "th", "", { scope: "col", class: column.style ?? cellStyle(column, index - fixed.length) });
    sortButton(header, column.title, column.style || column.kind === "text" ? 1 : -1, (sign) => {
      table.order = { column, sign };
      selectLines();
    });
  });
  byId("column-rules").textContent = columnRules(largest(names.map((name) => name.length)));
}

function cellStyle(column, index) {
  return `c${index} ${column.kind === "text" ? "text" : "number"}`;
}

// Return CSS that sizes the columns and, as the table narrows, hides them by rank. It thus also holds on paper.
function columnRules(longestName) {
  const PADDING = 2, WIDEST_TEXT = 16, place = String(table.lines.length).length + PADDING + 1;
  const widths = table.columns.map((column) => {
    const cells = largest([...column.texts, totalText(column, table.lines)].map((text) => text.length));
    const title = largest(column.title.split(" ").map((word) => word.length)) + 1.5;
    return PADDING + Math.max(title, column.kind === "text" ? Math.min(cells, WIDEST_TEXT) : cells);
  });
  const rules = table.columns.map((column, index) => {
    const isAsNeeded = (other) => other.rank < column.rank || (other.rank === column.rank && table.columns.findIndex(({ key }) => key === other.key) <= table.columns.findIndex(({ key }) => key === column.key));
    const name = PADDING + Math.min(longestName, 16 + 4 * column.rank);
    const needed = place + name + sum(widths.filter((_, other) => isAsNeeded(table.columns[other])));
    return `th.c${index} { width: ${widths[index]}ch }` + (column.rank ? `@container (width < ${needed}ch) { .c${index} { display: none } }` : "");
  });
  return [`th.place { width: ${place}ch }`, ...rules].join("\n");
}

function totalText(column, lines) {
  if (column.kind === "text" || column.kind === "error") return "";
  const isPartial = lines.some((line) => column.values[line] === "unknown");
  const total = lines.length === table.lines.length ? column.total : sum(numbersOf(column, lines));
  return (isPartial && column.kind !== "share" ? "≥ " : "") + FORMATS[column.kind](total, column);
}

function selectLines() {
  table.words = searchable(byId("search").value).split(/\s+/).filter(Boolean);
  const chosen = FILTERS.filter((key) => byId(key).value);
  const passes = (line, key) => table.columns.some((column) => column.key === key && choicesIn(key, column.values[line]).includes(byId(key).value));
  const matches = (line, word) => table.visibleText[line].includes(word) || table.detailText[line].includes(word);
  table.shown = table.lines.filter((line) => chosen.every((key) => passes(line, key)) && table.words.every((word) => matches(line, word)));
  if (table.order) {
    const { column, sign } = table.order, isAbsent = (line) => typeof column.values[line] !== (column.kind === "text" ? "string" : "number");
    const collator = new Intl.Collator("en", { numeric: true }), compare = column.kind === "text" ? collator.compare : (a, b) => a - b;
    table.shown.sort((a, b) => (isAbsent(a) || isAbsent(b) ? isAbsent(a) - isAbsent(b) : sign * compare(column.values[a], column.values[b])));
  }
  const terms = [...(table.words.length ? [`"${byId("search").value.trim()}"`] : []), ...chosen.map((key) => byId(key).value)];
  const count = whole(table.lines.length);
  byId("shown").textContent = terms.length ? `${whole(table.shown.length)} of ${count} rows match ${terms.join(" and ")}. The totals are of these rows.` : `All ${count} rows`;
  drawTotals(terms.length ? `Total of ${whole(table.shown.length)} shown` : "Total");
  for (const body of [...byId("layers").tBodies]) body.remove();
  table.bodies = new Map();
  byId("scroller").scrollTop = 0;
  drawLines(LINES_AT_ONCE);
  table.bodies.get(table.shown[0])?.querySelector("button").setAttribute("tabindex", 0);
}

function drawTotals(label) {
  byId("layers").tFoot.replaceChildren();
  const totals = add(byId("layers").tFoot, "tr");
  add(totals, "th", label, { scope: "row", colspan: 2 });
  table.columns.forEach((column, index) => add(totals, "td", totalText(column, table.shown), { class: cellStyle(column, index) }));
}

// Draw the shown lines up to this count. Each is a tbody, which also holds its remarks and its detail.
function drawLines(count) {
  for (const line of table.shown.slice(table.bodies.size, count)) {
    const body = byId("layers").insertBefore(document.createElement("tbody"), byId("layers").tFoot), cells = add(body, "tr", "", { class: "line" });
    body.dataset.line = line;
    table.bodies.set(line, body);
    add(cells, "td", line, { class: "number faint" });
    const name = add(add(cells, "th", "", { scope: "row", class: "name" }), "button", "", { type: "button", tabindex: -1, "aria-expanded": "false" });
    addBreakable(name, rowsOn(line)[0].name);
    table.columns.forEach((column, index) => drawCell(add(cells, "td", "", { class: cellStyle(column, index) }), column, line));
    const matchesUnseen = table.words.some((word) => !table.visibleText[line].includes(word));
    const unseen = matchesUnseen ? rowsOn(line).map((row) => `${row.type ?? "Nodes"}: ${row.nodes.join(", ")}`) : [];
    for (const text of new Set([...remarks(line), ...unseen])) addWideCell(body, "remark").textContent = text;
    if (line === table.open) drawDetail(line);
  }
}

function drawCell(cell, column, line) {
  const value = column.values[line];
  addBreakable(cell, column.texts[line], column.kind === "text" ? undefined : /$/);
  cell.classList.toggle("dla", column.key === "device" && value === "DLA");
  if (typeof value === "number" && value && !["share", "params"].includes(column.key)) {
    cell.classList.add("bar");
    cell.style.setProperty("--share", `${(100 * value) / column.most}%`);
  }
}

// Let a long name wrap after a separator, rather than within a word.
function addBreakable(parent, text, separators = /(?<=\S[/_+])/) {
  text.split(separators).forEach((part, index) => parent.append(...(index ? [document.createElement("wbr")] : []), part));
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
