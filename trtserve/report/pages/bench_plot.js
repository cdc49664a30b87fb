// The plots of `bench`. They are drawn in pixels, so their text keeps its size at any width.
const MARGIN = { top: 12, right: 36, bottom: 44 };
const LINE_HEIGHT = 16;
const AREA_PER_POINT = 3000; // In square pixels.
const MAX_STRETCH = 8;
const MARKER_RADIUS = 6;
const CHOSEN_RADIUS = 10;
const MARKERS = [
  "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
  "M-4-4h8v8h-8z",
  "M0-5.5l5 9.5h-10z",
  "M0-5.5l5.5 5.5l-5.5 5.5l-5.5-5.5z",
  "M0 5.5l5-9.5h-10z",
  "M-2-5h4v3h3v4h-3v3h-4v-3h-3v-4h3z",
  "M5.5 0l-9.5 5v-10z",
]; // There are 7 markers and 6 colors, so that their pairs do not repeat soon.
const DASHES = [null, "6 3", "2 3", "8 3 2 3"];

const tickText = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 6 });
const seriesColor = (index) => `var(--c${index % 6})`;

// An axis has its ticks, and `share`, which maps a value to its place from 0 to 1.
function linearAxis(title, highest, count) {
  const values = ticks(highest, count);
  return { title, ticks: values, share: (value) => value / values.at(-1) };
}

// Values that span a wide range get a logarithmic axis, or the small ones would all be in one place.
function fittingAxis(title, values, count) {
  const [lowest, highest] = [Math.min(...values), Math.max(...values)];
  if (lowest <= 0 || highest < 8 * lowest) return linearAxis(title, 1.02 * highest, count);
  const steps = 3 * Math.log10(highest / lowest) <= count + 2 ? [1, 2, 5] : [1];
  const all = [];
  for (let power = Math.floor(Math.log10(lowest)); !(all.at(-1) >= highest); power++) {
    all.push(...steps.map((step) => +`${step}e${power}`));
  }
  const first = all.findLastIndex((each) => each <= lowest);
  const round = all.slice(first, all.findIndex((each) => each >= highest) + 1);
  const share = (value) => Math.log(value / round[0]) / Math.log(round.at(-1) / round[0]);
  return { title: `${title} (log scale)`, ticks: round, share };
}

// Empty the plot and draw its axes. Return the bounds of its inner area, and the functions that place values in it.
function drawAxes(svg, width, height, across, up) {
  resetPlot(svg, width, height);
  const left = 30 + Math.max(...up.ticks.map((each) => textWidth(tickText(each))));
  const text = across.text ?? tickText;
  const right = width - Math.max(MARGIN.right, textWidth(text(across.ticks.at(-1))) / 2 + 1);
  const [top, bottom] = [MARGIN.top, height - MARGIN.bottom];
  const x = (value) => left + (right - left) * across.share(value);
  const y = (value) => bottom - (bottom - top) * up.share(value);
  for (const tick of up.ticks) {
    add(svg, "line", "", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) });
    add(svg, "text", tickText(tick), { x: left - 8, y: y(tick) + 4, "text-anchor": "end" });
  }
  let free = 0; // A tick whose text would touch the one before is left out.
  for (const tick of across.ticks) {
    const half = textWidth(text(tick)) / 2;
    if (x(tick) - half < free) continue;
    free = x(tick) + half + 8;
    add(svg, "line", "", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom + 4 });
    add(svg, "text", text(tick), { x: x(tick), y: bottom + 19, "text-anchor": "middle" });
  }
  add(svg, "text", across.title, { x: (left + right) / 2, y: height - 6, "text-anchor": "middle" });
  add(svg, "text", up.title, { transform: `translate(13 ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" });
  return { left, right, top, bottom, x, y };
}

// Return a function that writes a label in the free place nearest to a point. `obstacles` are boxes to keep clear.
function labeler(svg, area, obstacles) {
  const bands = {}; // The boxes that are taken, by horizontal band, so that a large sweep is still quick.
  const bandsOf = (box) => {
    const first = Math.floor(box.y / LINE_HEIGHT);
    const count = Math.floor((box.y + box.height) / LINE_HEIGHT) - first + 1;
    return Array.from({ length: count }, (_, index) => (bands[first + index] ??= []));
  };
  const take = (box) => bandsOf(box).forEach((band) => band.push(box));
  const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
  const isFree = (box) =>
    box.x >= area.left &&
    box.x + box.width <= area.right + MARGIN.right &&
    box.y >= 0 &&
    box.y + box.height <= area.bottom &&
    !bandsOf(box).some((band) => band.some((other) => overlap(box, other)));
  obstacles.forEach(take);

  function nearestFreeBox(x, y, width) {
    for (let distance = MARKER_RADIUS + 1; distance < area.right + area.bottom; distance *= 1.12) {
      const count = 4 * Math.ceil(distance / 4);
      for (let step = 0; step < count; step++) {
        const [dx, dy] = [Math.cos((2 * Math.PI * step) / count), Math.sin((2 * Math.PI * step) / count)];
        const side = (part) => Math.max(-1, Math.min(1, 2 * part)); // The box lies beyond the end of its leader line.
        const end = { x: x + distance * dx, y: y + distance * dy };
        const box = {
          x: end.x + ((side(dx) - 1) * width) / 2,
          y: end.y + ((side(dy) - 1) * LINE_HEIGHT) / 2,
          width,
          height: LINE_HEIGHT,
        };
        if (isFree(box)) return { box, end, distance };
      }
    }
  }

  const leaders = add(svg, "g", "", { class: "leaders" }); // Labels are added later, so they cover these lines.
  return (text, x, y, color = "var(--ink)") => {
    const found = nearestFreeBox(x, y, textWidth(text) + 6);
    if (!found) return false;
    const { box, end, distance } = found;
    take(box);
    if (distance > CHOSEN_RADIUS) add(leaders, "line", "", { stroke: color, x1: x, y1: y, x2: end.x, y2: end.y });
    add(svg, "text", text, { class: "label", style: `fill: ${color}`, x: box.x + 3, y: box.y + 12 });
    return true;
  };
}

// Draw a series' line through `path`, and return its markers. Series differ by marker and dashes as well as by color.
function drawSeries(svg, series, index, path, places = path) {
  const color = seriesColor(index);
  const group = add(svg, "g", "", {
    stroke: color,
    "stroke-width": 1.5,
    fill: series.isHollow ? "var(--page)" : color,
  });
  const dashes = DASHES[Math.floor(index / MARKERS.length) % DASHES.length];
  add(group, "polyline", "", { points: path.join(" "), fill: "none", "stroke-dasharray": dashes });
  return places.map((place) =>
    add(group, "path", "", { class: "point", d: MARKERS[index % MARKERS.length], transform: `translate(${place})` }),
  );
}

// Draw a dashed line, and return its box.
function drawThreshold(svg, x1, y1, x2, y2) {
  add(svg, "line", "", { class: "threshold", x1, y1, x2, y2 });
  return { x: x1 - 0.5, y: y1 - 0.5, width: x2 - x1 + 1, height: y2 - y1 + 1 };
}

// The plot grows by `stretch` until every label has a place.
function drawRuns(svg, plot, width, stretch = 1) {
  const points = plot.series.flatMap((series, index) =>
    series.points.map((each) => ({ ...each, color: seriesColor(index) })),
  );
  const height = Math.round(
    stretch * Math.max(360, Math.min(460, width / 2), (AREA_PER_POINT * points.length) / width),
  );
  const throughputs = points.map((each) => each.x);
  const latencies = points.map((each) => each.y).concat(plot.budget ?? []);
  const across = fittingAxis("Samples per second", throughputs, Math.min(8, width / 90));
  const up = fittingAxis("p99 latency in ms", latencies, 7);
  const area = drawAxes(svg, width, height, across, up);
  const { x, y } = area;
  const obstacles = plot.budget ? [drawThreshold(svg, area.left, y(plot.budget), area.right, y(plot.budget))] : [];
  byId("legend").replaceChildren();
  plot.series.forEach((series, index) => {
    const path = series.points.map((each) => [x(each.x), y(each.y)]);
    const markers = drawSeries(svg, series, index, path);
    series.points.forEach((point, place) => add(markers[place], "title", point.title));
    const item = add(byId("legend"), "li");
    item.innerHTML = '<svg width="40" height="14" aria-hidden="true"></svg>';
    drawSeries(item.firstChild, series, index, ["0,7", "40,7"], ["20,7"]);
    add(item, "span", series.title);
  });
  const chosen = points.find((each) => each.isChosen);
  if (chosen) add(svg, "circle", "", { class: "ring", cx: x(chosen.x), cy: y(chosen.y), r: CHOSEN_RADIUS });
  const hints = [plot.hasShortLabels && "Each label is batch × load.", chosen && "The chosen run is circled."];
  byId("caption").textContent = hints.filter(Boolean).join(" ");

  for (const each of points) {
    const radius = each.isChosen ? CHOSEN_RADIUS : MARKER_RADIUS;
    obstacles.push({ x: x(each.x) - radius, y: y(each.y) - radius, width: 2 * radius, height: 2 * radius });
  }
  const label = labeler(svg, area, obstacles);
  if (plot.budget) label(`Budget: ${tickText(plot.budget)} ms`, area.left, y(plot.budget));
  const allFit = points.every((each) => label(each.label, x(each.x), y(each.y), each.color));
  if (!allFit && stretch < MAX_STRETCH) drawRuns(svg, plot, width, 2 * stretch);
}

// The bins differ in width, so the axis is stretched to give each the same room.
function drawHistogram(svg, { bins, edgeTexts, percentiles }, width) {
  const share = (ms) => {
    const index = bins.findLastIndex(([low]) => low <= ms);
    const [low, high] = bins[index];
    return (index + (high > low ? (ms - low) / (high - low) : 0.5)) / bins.length;
  };
  const edges = [...bins.map(([low]) => low), bins.at(-1)[1]];
  const up = linearAxis("Queries", Math.max(4, 1.25 * Math.max(...bins.map((each) => each[2]))), 5);
  const across = { title: "Latency in ms", ticks: edges, share, text: (ms) => edgeTexts[edges.indexOf(ms)] };
  const area = drawAxes(svg, width, 300, across, up);
  const step = (area.right - area.left) / bins.length;
  bins.forEach(([, , count], index) => {
    add(svg, "rect", "", {
      class: "bar",
      x: area.left + index * step,
      width: step,
      y: area.y(count),
      height: area.bottom - area.y(count),
    });
  });
  // Each line starts lower than the one to its left, so none crosses a label.
  Object.entries(percentiles).forEach(([name, ms], index) => {
    const [x, y] = [area.x(ms), area.top + index * LINE_HEIGHT];
    drawThreshold(svg, x, y, x, area.bottom);
    add(svg, "text", name, { class: "label", x: x + 4, y: y + 10 });
  });
  byId("caption").textContent =
    "Each bar is one row of the table. The bars have the same width, though their ranges may differ.";
}
