// The page's state and summary cards. Names from a model are always set as text, never as HTML.
const sides = JSON.parse(document.getElementById("sides").textContent);
const state = { unit: 0, picked: null };
const views = () => sides.map((side) => side[Math.min(state.unit, side.length - 1)]);

const whole = (value) => value.toLocaleString("en");
const digits = (value) => (value >= 100 ? whole(Math.round(value)) : value >= 0.01 ? value.toPrecision(3) : value.toFixed(4));

function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${+(size / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function drawCards() {
  byId("cards").replaceChildren();
  views().forEach((view, number) => {
    const card = add(byId("cards"), "div", "", { class: "card" });
    const heading = add(card, "h3", sides.length > 1 ? `${"AB"[number]}: ${view.name}${view.verdict ? ". " : ""}` : "");
    if (view.verdict) add(heading, "span", view.verdict, { class: view.fits ? "good" : view.fits === false ? "bad" : "" });
    const times = add(card, "div", "", { class: "times" });
    for (const [label, ms] of view.times) if (ms !== null) add(add(times, "div", label), "b", `${digits(ms)} ms`);
    if (view.times.at(3)[1] === null) add(times, "div", "Nothing was run. `trtserve profile --html` measures an engine.", { class: "faint" });
    const facts = add(card, "dl");
    for (const [label, text] of [...view.facts, ...view.warnings.map((each) => ["Warning", each])]) {
      add(facts, "dt", label);
      add(facts, "dd", text, { class: label === "" || label === "Warning" ? "bad" : "" });
    }
  });
}

function pick(layer) {
  state.picked = layer;
  const parts = layer ? [`${layer.name}: ${layer.type ?? "added by the backend"}`, layer.nodes && `Nodes: ${layer.nodes}`, layer.reasons] : [];
  byId("detail").textContent = parts.filter(Boolean).join(". ") || "Pick a layer for its nodes and its reasons. A time with ~ is a share of a fused kernel's, by MACC.";
  drawRows();
  drawGraph();
}

function show(unit) {
  state.unit = unit;
  [...byId("units").children].forEach((button, number) => button.setAttribute("aria-pressed", number === unit));
  drawCards();
  prepareTable();
  drawMemory();
  layOutGraph();
  pick(null);
}

function start() {
  sides[0].forEach((view, number) => add(byId("units"), "button", view.unit).addEventListener("click", () => show(number)));
  for (const id of ["search", "device", "precision"]) byId(id).addEventListener("input", selectRows);
  byId("scroller").addEventListener("scroll", drawRows);
  byId("graph").addEventListener("scroll", drawGraph);
  byId("graph").addEventListener("click", pickInGraph);
  addEventListener("resize", drawGraph);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawGraph);
  show(0);
}
