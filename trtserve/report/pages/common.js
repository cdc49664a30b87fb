// What every page uses. Text from a model or a user is always set as text, never as HTML.
const byId = (id) => document.getElementById(id);

// Append an element, in its parent's namespace. An attribute that is null, undefined or false is left out.
function add(parent, tag, text = "", attributes = {}) {
  const made = document.createElementNS(parent.namespaceURI, tag);
  made.textContent = text;
  for (const [name, value] of Object.entries(attributes)) {
    if ((value ?? false) !== false) made.setAttribute(name, value);
  }
  return parent.appendChild(made);
}

function resetPlot(svg, width, height) {
  svg.replaceChildren();
  svg.setAttribute("width", width);
  svg.setAttribute("height", height);
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
}

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `12px ${getComputedStyle(document.body).fontFamily}`;
const textWidth = (text) => Math.ceil(ruler.measureText(text).width); // Of a plot's text, in pixels.

// Return about `count` round axis values, from 0 to at least `highest`.
function ticks(highest, count = 5) {
  const power = 10 ** Math.floor(Math.log10((highest || 1) / count));
  const step = power * [1, 2, 5, 10].find((each) => count * each * power >= highest);
  const length = Math.max(1, Math.ceil(highest / step)) + 1;
  return Array.from({ length }, (_, index) => +(index * step).toPrecision(12));
}

// Fill a column's header with a button that calls `sort(sign)`. The header is not drawn again, so it keeps the focus.
function sortButton(header, title, firstSign, sort) {
  add(header, "button", title, { type: "button" }).addEventListener("click", () => {
    const sign = { ascending: -1, descending: 1 }[header.ariaSort] ?? firstSign;
    for (const other of header.closest("thead").querySelectorAll("[aria-sort]")) other.removeAttribute("aria-sort");
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    sort(sign);
  });
}

// The lines come from `csv_line`. Without the byte order mark, Excel misreads UTF-8.
function saveCsv(name, lines) {
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href));
}
