// Only the visible rows are rendered, so that thousands of layers scroll smoothly.
const ROW = 27, ROWS_DRAWN = 40;
const table = { columns: [], all: [], rows: [], order: null };
const COLUMNS = [
  { key: "place", title: "#", width: 52, words: String, isNumber: true },
  { key: "name", title: "Layer", width: 210 },
  { key: "type", title: "Type", width: 130, words: (type) => type.replaceAll("BatchNormalization", "BN").replaceAll(" ", "") },
  { key: "shape", title: "Output", width: 112, givesWay: true },
  { key: "params", title: "Params", width: 88, words: whole, isNumber: true, givesWay: true },
  { key: "macc", title: "MACC", width: 108, words: whole, isNumber: true, hasBar: true, absent: "unknown" },
  { key: "weight_bytes", title: "Weights", width: 84, words: bytes, isNumber: true, hasBar: true, isPaired: true },
  { key: "device", title: "Device", width: 70, words: (device) => device.toUpperCase(), isPaired: true },
  { key: "precision", title: "Precision", width: 86, isPaired: true },
  { key: "error", title: "Error", width: 72, words: (error) => (error ? error.toPrecision(2) : "0"), isNumber: true, hasBar: true, isPaired: true },
  { key: "ms", title: "Measured ms", width: 112, words: digits, isNumber: true, hasBar: true, isPaired: true },
  { key: "estimated_ms", title: "Estimated ms", width: 112, words: digits, isNumber: true, hasBar: true, isPaired: true },
  { key: "bound_by", title: "Bound by", width: 82 },
  { key: "reasons", title: "Reasons", width: 260 },
];

function prepareTable() {
  const [first, second] = views(), others = new Map((second?.layers ?? []).map((layer) => [layer.name, layer]));
  table.all = first.layers.map((layer, place) => [Object.assign(layer, { place }), others.get(layer.name)]);
  for (const [, other] of table.all) others.delete(other?.name);
  for (const layer of others.values()) table.all.push([{ name: layer.name, place: table.all.length }, layer]);
  table.columns = COLUMNS.filter((column) => !(second && column.givesWay)).flatMap((column) =>
    second && column.isPaired ? [0, 1].map((side) => ({ ...column, side, title: `${"AB"[side]} ${column.title}`, width: column.width + 20 })) : [{ ...column, side: 0 }],
  ).filter((column) => table.all.some((row) => (valueOf(row, column) ?? "") !== ""));
  for (const column of table.columns) {
    const peers = table.columns.filter((other) => other.key === column.key);
    column.most = table.all.reduce((most, row) => Math.max(most, ...peers.map((peer) => valueOf(row, peer) || 0)), 0);
  }
  for (const key of ["device", "precision"]) {
    byId(key).replaceChildren();
    add(byId(key), "option", `Any ${key}`, { value: "" });
    for (const value of new Set(table.all.flat().map((layer) => layer?.[key]))) if (value) add(byId(key), "option", value);
  }
  table.order = null;
  selectRows();
}

function valueOf(row, column) {
  return row[column.side]?.[column.key];
}

function selectRows() {
  const words = byId("search").value.toLowerCase();
  const fits = (layer) => layer && ["device", "precision"].every((key) => !byId(key).value || layer[key] === byId(key).value) &&
    [layer.name, layer.type, layer.nodes, layer.reasons].join(" ").toLowerCase().includes(words);
  table.rows = table.all.filter((row) => row.some(fits));
  if (table.order) {
    const { column, sign } = table.order, key = (row) => valueOf(row, column) ?? (column.isNumber ? -1 : "");
    table.rows.sort((a, b) => sign * (key(a) < key(b) ? -1 : key(a) > key(b) ? 1 : 0));
  }
  byId("shown").textContent = `${whole(table.rows.length)} of ${whole(table.all.length)} layers`;
  const element = byId("layers"), widths = element.querySelector("colgroup");
  widths.replaceChildren();
  element.tHead.replaceChildren();
  const titles = add(element.tHead, "tr");
  for (const column of table.columns) {
    const sign = table.order?.column === column ? table.order.sign : 0;
    add(widths, "col", "", { style: `width: ${column.width}px` });
    const title = add(titles, "th", column.title + ["▼", "", "▲"][sign + 1], {
      class: column.isNumber ? "number" : "", tabindex: 0, "aria-sort": ["descending", "none", "ascending"][sign + 1],
    });
    const sort = () => { table.order = { column, sign: -sign || (column.isNumber && column.key !== "place" ? -1 : 1) }; selectRows(); };
    title.addEventListener("click", sort);
    title.addEventListener("keydown", (event) => event.key === "Enter" && sort());
  }
  byId("scroller").scrollTop = 0;
  drawRows();
}

function drawRows() {
  const body = document.createElement("tbody"), first = Math.max(0, Math.floor(byId("scroller").scrollTop / ROW) - 10);
  const gap = (count) => add(add(body, "tr", "", { class: "gap" }), "td", "", { style: `height: ${Math.max(0, count) * ROW}px` });
  gap(first);
  for (const row of table.rows.slice(first, first + ROWS_DRAWN)) {
    const line = add(body, "tr", "", { class: row.includes(state.picked) ? "picked" : "" });
    line.addEventListener("click", () => pick(row[0].nodes === undefined ? row[1] : row[0]));
    for (const column of table.columns) drawCell(line, row, column);
  }
  gap(table.rows.length - first - ROWS_DRAWN);
  byId("layers").tBodies[0].replaceWith(body);
}

function drawCell(line, row, column) {
  const value = valueOf(row, column), isSplit = column.key === "ms" && row[column.side]?.is_split;
  const text = value === undefined ? "" : value === null ? column.absent ?? "" : (isSplit ? "~" : "") + (column.words ?? String)(value);
  const cell = add(line, "td", "", { title: text });
  add(cell, "bdi", text, { dir: "ltr" });
  cell.className = column.isNumber ? "number" : column.key === "name" ? "name" : value === "dla" ? "dla" : "";
  if (column.hasBar && value) {
    cell.classList.add("share");
    cell.style.setProperty("--share", `${(100 * value) / column.most}%`);
  }
}
