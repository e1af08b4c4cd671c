// Plots each .chart from the series in its data-chart attribute, in the page's own colours.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = "13px system-ui, sans-serif";

// Shortens a name to a width, from its middle, since names often start alike.
function fitted(text, width) {
  const letters = [...text];
  for (let kept = Math.min(letters.length >> 1, 40); kept > 1 && ruler.measureText(text).width > width; kept--) {
    text = `${letters.slice(0, kept).join("")}…${letters.slice(-kept).join("")}`;
  }
  return text;
}

// Plotly reads a little HTML in labels, and users' text must stay text. The marks keep its direction to itself.
function asText(text, width) {
  return `\u2068${fitted(text, width).replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`)}\u2069`;
}

function trace({ name, tone, x, y, dashed }, chart, width) {
  const paint = colour(`series-${tone}`);
  const style = {
    lines: {},
    areas: { fill: "tozeroy", fillcolor: `${paint}26` },
    stack: { stackgroup: "all", fillcolor: `${paint}d9`, line: { color: colour("card"), width: 0.6 } },
  }[chart.kind];
  const line = { color: paint, width: 2, dash: dashed ? "dash" : "solid" };
  return { name: asText(name, width), x, y, mode: "lines", line, hoverinfo: chart.kind === "areas" ? "x+name" : "all", ...style };
}

function band({ tone, x, band: [lows, highs] }) {
  const outline = { x: [...x, ...[...x].reverse()], y: [...highs, ...[...lows].reverse()] };
  return { ...outline, mode: "lines", line: { width: 0 }, fill: "toself", fillcolor: `${colour(`series-${tone}`)}26`, hoverinfo: "skip" };
}

function axis({ title, format, ...rest }) {
  return {
    title: { text: title, standoff: 8 }, tickformat: format, hoverformat: format?.replace(/^\.0%/, ".1%"),
    gridcolor: colour("line"), zeroline: false, automargin: true, fixedrange: true, nticks: innerWidth < 600 ? 4 : 6, tickangle: 0, ticklabelstandoff: 4, ...rest,
  };
}

// Plotly is large, so it is fetched only for a page that has a chart in sight.
let plotly;
const loadPlotly = () => (plotly ??= new Promise((onload) => {
  const src = document.querySelector("[data-script]").dataset.script;
  document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror: () => (plotly = null) }));
}));

const plotted = new Set();

export async function plotCharts() {
  const inSight = () => [...document.querySelectorAll(".chart")].filter((each) => !each.closest("details:not([open])"));
  if (inSight().length) await loadPlotly();
  for (const element of plotted) if (!element.isConnected && plotted.delete(element)) Plotly.purge(element);
  for (const element of inSight()) {
    plotted.add(element);
    const chart = JSON.parse(element.dataset.chart);
    const layout = {
      xaxis: axis(chart.x), yaxis: axis(chart.y), showlegend: false, dragmode: false,
      margin: { l: 8, r: 12, t: 8, b: 8 }, paper_bgcolor: "transparent", plot_bgcolor: "transparent",
      font: { family: "system-ui, sans-serif", size: 12, color: colour("muted") },
      hoverdistance: -1,
      hovermode: chart.kind === "areas" ? "closest" : "x unified",
      hoverlabel: { namelength: -1, bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("ink") } },
    };
    const traces = [...chart.series.filter((each) => each.band).map(band), ...chart.series.map((each) => trace(each, chart, element.clientWidth * 0.35))];
    Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true });
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", plotCharts);
