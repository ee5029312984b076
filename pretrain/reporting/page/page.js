// Draws each figure from the JSON inside it, and redraws as the controls change.
"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];
const dataOf = (figure) => JSON.parse(figure.querySelector("script").textContent);
const css = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
const isOn = (button) => button.ariaPressed === "true";

const CONFIG = { displayModeBar: false, responsive: true, typesetMath: false, showTips: false };
const TIME_UNITS = [[86400, "days"], [3600, "hours"], [60, "minutes"], [1, "seconds"]];
const runButtons = all("[data-run]");
const axisButtons = all("[data-axis]");

// Names that differ only in their ends, as in a sweep, stay apart.
function shortened(text, longest) {
  const letters = [...text];
  const half = Math.floor((longest - 1) / 2);
  if (letters.length <= longest) return text;
  return [...letters.slice(0, longest - 1 - half), "…", ...letters.slice(-half)].join("");
}

// Plotly reads tags and entities in any text, and %{...} in a template. The two marks around the
// text keep a right-to-left one from reordering the numbers beside it.
function plain(text, longest) {
  const escaped = shortened(text, longest).replace(/[&<>%$]/g, (mark) => `&#${mark.charCodeAt(0)};`);
  return `\u2068${escaped}\u2069`;
}

function written(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-3)) return value.toExponential(2);
  return value.toLocaleString("en", { maximumSignificantDigits: size < 1000 ? 4 : 9 });
}

function baseLayout() {
  return {
    font: { family: css("font-family"), size: 12, color: css("--quiet") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hoverlabel: { bgcolor: css("--card"), bordercolor: css("--line"), font: { color: css("--text") } },
    // A finger should scroll the page, and not zoom.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
}

function tracesOf(line, x, namesSteps) {
  const color = css(`--colour-${line.run % 10}`);
  const dash = ["solid", "dash", "dot"][Math.floor(line.run / 10) % 3];
  const name = plain(runButtons[line.run].textContent, 40);
  const step = (n) => (namesSteps ? ` at step ${line.step[n].toLocaleString("en")}` : "");
  const near = (n) => (line.trend?.[n] == null ? "" : ` (smoothed ${written(line.trend[n])})`);
  const told = (value, n) =>
    `${name}: <b>${value === null ? "not finite" : written(value)}</b>${near(n)}${step(n)}`;
  const hovertemplate = "%{text}<extra></extra>";
  const faint = { x, y: line.values, mode: "lines", line: { color, width: 1 }, opacity: 0.4, hoverinfo: "skip" };
  const main = {
    x, y: line.trend?.map((y, n) => (line.values[n] === null ? null : y)) ?? line.values,
    text: line.values.map(told), hovertemplate,
    mode: x.length <= 40 ? "lines+markers" : "lines", line: { color, dash, width: 2 }, marker: { size: 5 },
  };
  const broken = line.values.flatMap((value, n) => (value === null ? [n] : []));
  const crosses = {
    x: broken.map((n) => x[n]), y: broken.map(() => 0.97), yaxis: "y2",
    text: broken.map((n) => told(null, n)), hovertemplate,
    mode: "markers", cliponaxis: false, marker: { color, symbol: "x", size: 9 },
  };
  return [line.trend && faint, main, broken.length && crosses].filter(Boolean);
}

function drawCurves(figure) {
  const chart = dataOf(figure);
  const axis = axisButtons.find(isOn).dataset.axis;
  const lines = chart.lines.filter((line) => isOn(runButtons[line.run]));
  const last = Math.max(0, ...lines.map((line) => line[axis].at(-1)));
  const [size, unit] =
    axis === "seconds"
      ? TIME_UNITS.find(([size]) => last >= 2 * size || size === 1)
      : [1, axis === "step" ? "steps" : axis];
  const isLog = isOn(figure.querySelector("button"));
  const grid = { gridcolor: css("--line"), zeroline: false, automargin: true, exponentformat: "B" };
  const isTiny = lines.every((line) => line.values.every((value) => Math.abs(value) < 0.1));
  const layout = {
    ...baseLayout(),
    margin: { l: 40, r: 10, t: 8, b: 36 },
    hovermode: "x unified",
    xaxis: {
      ...grid, title: { text: unit, standoff: 4, font: { size: 12 } }, range: [0, (1.02 * last) / size],
      showgrid: false, showline: true, linecolor: css("--line"), nticks: 7,
      unifiedhovertitle: { text: `%{x:${axis === "seconds" ? ".4~r" : ",d"}} ${unit}` },
      spikecolor: css("--quiet"), spikethickness: -1, spikedash: "dot",
    },
    yaxis: {
      ...grid, type: isLog ? "log" : "linear", nticks: 6, minorloglabels: "complete",
      exponentformat: isTiny || isLog ? "e" : "B", rangemode: chart.from_zero ? "tozero" : "normal",
    },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  // Pointing finds each run's nearest value, and those need not be of one step.
  const inStep = (one) => lines.every(({ step }) => step.every((x, n) => x === (one.step[n] ?? x)));
  const namesSteps = axis !== "step" || !lines.every(inStep);
  const traces = lines.flatMap((line) => tracesOf(line, line[axis].map((x) => x / size), namesSteps));
  return Plotly.react(figure.querySelector(".plot"), traces, layout, CONFIG);
}

function drawMatrix(figure) {
  const { labels, counts } = dataOf(figure);
  const plot = figure.querySelector(".plot");
  const room = plot.parentElement.clientWidth;
  const longest = room < 440 ? 10 : 18;
  const ticks = labels.map((label) => plain(label, longest));
  const pen = document.createElement("canvas").getContext("2d");
  pen.font = `12px ${css("font-family")}`;
  const widths = labels.map((label) => pen.measureText(shortened(label, longest)).width);
  const widest = Math.ceil(Math.max(...widths)) + 10;
  const left = widest + 22;
  // Below a size that can be read, the matrix scrolls sideways.
  const side = Math.min(room - left, 200 + 24 * labels.length);
  const cell = Math.max(Math.floor(side / labels.length), 18);
  const isUpright = widest > cell;
  const top = (isUpright ? widest : 22) + 22;

  const shares = counts.map((row) => {
    const total = row.reduce((sum, count) => sum + count);
    return row.map((count) => (total ? count / total : 0));
  });
  const cells = (text) => counts.map((row, y) => row.map((count, x) => text(count, y, x)));
  const digits = String(Math.max(...counts.flat())).length;
  const trace = {
    type: "heatmap", z: shares.map((row) => row.map((share) => share ** 0.7)), // So that a small share shows.
    zmin: 0, zmax: 1, xgap: 1, ygap: 1, showscale: false,
    colorscale: [[0, css("--page")], [1, css("--strong")]],
    text: cells((count) => (count ? String(count) : "")), texttemplate: "%{text}",
    textfont: { size: Math.min(Math.max(Math.floor((1.5 * cell) / digits), 7), cell > 60 ? 15 : 12) },
    hovertext: cells((count, y, x) =>
      `True: ${plain(labels[y], 60)}<br>Predicted: ${plain(labels[x], 60)}<br>` +
      `<b>${count.toLocaleString("en")}</b>, or ${(100 * shares[y][x]).toFixed(1)}% of the row`),
    hovertemplate: "%{hovertext}<extra></extra>",
  };
  // Cells are placed by number, since Plotly would read labels such as 007 as numbers or dates.
  const axis = (title) => ({
    tickvals: labels.map((_, n) => n), ticktext: ticks, ticks: "", ticklabelstandoff: 4,
    tickfont: { color: css("--text") },
    title: { text: title, font: { size: 12 } }, showgrid: false, zeroline: false, fixedrange: true,
  });
  const layout = {
    ...baseLayout(),
    width: left + cell * labels.length, height: top + cell * counts.length,
    margin: { l: left, t: top, r: 0, b: 0 },
    xaxis: { ...axis("Predicted"), side: "top", tickangle: isUpright ? -90 : 0 },
    yaxis: { ...axis("True"), autorange: "reversed" },
  };
  return Plotly.react(plot, [trace], layout, { ...CONFIG, responsive: false });
}

// Plotly cannot measure a figure that is folded away.
const unfolded = (selector) => all(selector).filter((each) => !each.closest("details:not([open])"));
const drawAllCurves = () => Promise.all(unfolded(".curves").map(drawCurves));
const drawMatrices = () => Promise.all(all(".matrix").map(drawMatrix));
const drawAll = () => Promise.all([drawAllCurves(), drawMatrices()]);

for (const button of [...runButtons, ...all(".curves button")]) {
  button.addEventListener("click", () => {
    button.ariaPressed = !isOn(button);
    const figure = button.closest(".curves");
    figure ? drawCurves(figure) : drawAllCurves();
  });
}
for (const button of axisButtons) {
  button.addEventListener("click", () => {
    for (const other of axisButtons) other.ariaPressed = other === button;
    drawAllCurves();
  });
}
for (const details of all("#training details")) details.addEventListener("toggle", drawAllCurves);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
addEventListener("resize", drawMatrices);
drawAll().then(() => document.body.classList.add("drawn"));
