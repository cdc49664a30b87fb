// The page of `bench`: its table sorts and saves the rows that the HTML holds, and its plot follows the window.
const MIN_WIDTH = 280;
const PRINT_WIDTH = 680; // It fits A4 and Letter paper.

const table = byId("rows");
const rows = [...table.tBodies[0].rows];
const order = [...rows.keys()];

[...table.tHead.rows[0].cells].forEach((header, column) => {
  const keys = data.sortKeys[column];
  const title = header.textContent;
  header.replaceChildren();
  sortButton(header, title, 1, (sign) => {
    order.sort((a, b) => sign * ((keys[a] > keys[b]) - (keys[a] < keys[b])));
    table.tBodies[0].append(...order.map((index) => rows[index]));
    fitTable(); // The arrow widens a header.
  });
});
byId("save").addEventListener("click", () => {
  saveCsv("benchmark.csv", [data.csvHeader, ...order.map((index) => data.csvRows[index])]);
});

function drawPlot(width) {
  (data.plot.bins ? drawHistogram : drawRuns)(byId("plot"), data.plot, Math.max(MIN_WIDTH, width));
}

function fitTable() {
  table.classList.remove("stacked");
  table.classList.toggle("stacked", table.offsetWidth > table.parentElement.clientWidth);
}

function fitWindow() {
  fitTable();
  drawPlot(table.parentElement.clientWidth);
}
fitWindow();
addEventListener("resize", fitWindow);
addEventListener("beforeprint", () => drawPlot(PRINT_WIDTH));
addEventListener("afterprint", fitWindow);
