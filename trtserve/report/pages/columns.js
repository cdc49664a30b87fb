// The text, the totals and the widths of the layer table's columns.
const PADDING = 2; // This and the other widths are in characters.
const WIDEST_TEXT = 16;
const SORT_ARROW = 2.5; // It includes what a title gains by being bold.

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const largest = (numbers) => numbers.reduce((most, each) => Math.max(most, each), 0);
const longest = (texts) => largest(texts.map((text) => text.length));
const whole = (value) => value.toLocaleString("en");

// An exact tie rounds to even, as it does in the terminal. toFixed alone would round it up.
function fixed(value, digits) {
  const tieAfterEvenDigit = value.toFixed(digits + 40).match(/^(.*[02468])50{39}$/);
  return tieAfterEvenDigit?.[1] ?? value.toFixed(digits);
}

const FORMATS = {
  count: whole,
  ms: (ms) => fixed(ms, 3),
  estimate: (ms) => fixed(ms, 4),
  share: (value, column) => `${fixed(100 * (value / (column.total || 1)), 1)}%`,
  error: (error) => (error ? error.toPrecision(2) : "0"),
};

function numbersOf(column, lines) {
  return lines.map((line) => column.values[line]).filter((value) => typeof value === "number");
}

function cellText(column, line) {
  const value = column.values[line];
  if (value !== null) return typeof value === "number" ? FORMATS[column.kind](value, column) : value;
  const isMainFigure = column.rank === 0 && column.kind !== "text";
  if (!isMainFigure) return "";
  const { within } = table.sides[column.side][line];
  return within == null ? "-" : `in #${within}`;
}

function totalText(column, lines) {
  if (column.kind === "text" || column.kind === "error") return "";
  const isPartial = lines.some((line) => column.values[line] === "unknown");
  const total = lines.length === table.lines.length ? column.total : sum(numbersOf(column, lines));
  return (isPartial && column.kind !== "share" ? "≥ " : "") + FORMATS[column.kind](total, column);
}

function cellClass(column, index) {
  return `c${index} ${column.kind === "text" ? "text" : "number"}`;
}

function columnWidth(column) {
  const title = longest(column.title.split(" ")) + SORT_ARROW;
  const cells = longest([...column.texts, totalText(column, table.lines)]);
  return PADDING + Math.max(title, column.kind === "text" ? Math.min(cells, WIDEST_TEXT) : cells);
}

// Return CSS that sizes the columns and, as the table narrows, hides them by rank. It thus also holds on paper.
function columnRules(longestName) {
  const widths = table.columns.map(columnWidth);
  const placeWidth = PADDING + String(table.lines.length).length + 1;
  // The columns of A and B that have one key get one position, so that they are hidden together.
  const position = (column) => table.columns.findIndex((other) => other.key === column.key);
  const rules = [`th.place { width: ${placeWidth}ch }`];
  table.columns.forEach((column, index) => {
    rules.push(`th.c${index} { width: ${widths[index]}ch }`);
    if (column.rank === 0) return;
    const staysAsLong = (other) => (other.rank - column.rank || position(other) - position(column)) <= 0;
    const nameWidth = PADDING + Math.min(longestName, WIDEST_TEXT + 4 * column.rank);
    const needed = placeWidth + nameWidth + sum(widths.filter((_, other) => staysAsLong(table.columns[other])));
    rules.push(`@container (width < ${needed}ch) { .c${index} { display: none } }`);
  });
  return rules.join("\n");
}
