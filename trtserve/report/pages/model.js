// Connects the controls, and switches between the page's views.
const tables = JSON.parse(byId("tables").textContent);
const viewButtons = [...byId("views").children];

function showView(number) {
  viewButtons.forEach((button, index) => (button.ariaPressed = index === number));
  document.querySelectorAll(".cards").forEach((cards, index) => (cards.hidden = index !== number));
  loadTable(tables[number]);
  drawMemory();
  drawGraph();
}

function saveShownLines() {
  saveCsv("layers.csv", [table.csv_header, ...table.shown.map((line) => table.csv[line])]);
}

viewButtons.forEach((button, index) => button.addEventListener("click", () => showView(index)));
for (const id of ["search", ...FILTERS]) byId(id).addEventListener("input", selectLines);
byId("save").addEventListener("click", saveShownLines);
byId("scroller").addEventListener("scroll", drawNearTheEnd);
byId("layers").addEventListener("click", clickInTable);
byId("layers").addEventListener("keydown", keyInTable);
byId("graph").addEventListener("click", pickInGraph);
byId("graph").addEventListener("keydown", keyInGraph);
addEventListener("resize", drawMemory);
addEventListener("beforeprint", () => drawLines(Infinity));
matchMedia("print").addEventListener("change", () => drawLines(Infinity));
showView(0);
