"use strict";
// The sizes of one tensor's entries over time, against the range of its dtype.

// The smallest number, the smallest with full precision, and the largest.
const DTYPE_RANGES = {
  float16: [6e-8, 6.1e-5, 65504],
  bfloat16: [9.2e-41, 1.2e-38, 3.4e38],
  float32: [1.4e-45, 1.2e-38, 3.4e38],
  float64: [5e-324, 2.2e-308, 1.7e308],
};
const LIMIT_NAMES = ["rounds to 0 below", "loses precision below", "overflows above"];
const NEAR_DECADES = 10; // a limit further from the entries is left off the chart

function histogramCells(histograms, series) {
  return histograms.flatMap(({ counts, left, right }) => {
    const [lowest, ...byDecade] = counts[series.place];
    const entries = d3.sum(byDecade);
    return byDecade.map((inDecade, up) => ({ left, right, y: lowest + up, share: inDecade / entries })).filter((cell) => cell.share);
  });
}

// A gradient is computed at the loss scale, so its limits in true units move with that. A ratio has none.
function dtypeLimits(histograms, series) {
  const isScaled = series.kind !== "activation";
  const range = series.kind === "update" ? [] : DTYPE_RANGES[series.dtype] ?? [];
  return range.map((limit, which) => ({
    text: `${series.dtype} ${LIMIT_NAMES[which]} ${number(limit)}`,
    points: histograms.flatMap(({ left, right, scale }) => [left, right].map((x) => ({ x, y: Math.log10(limit) - (isScaled ? Math.log10(scale) : 0) }))),
  }));
}

// The histograms in the zoom, each with the stretch that it is drawn over.
function histogramsWithin(track, [start, end]) {
  const edges = columnEdges(track.histograms.map((each) => each.steps), track);
  const placed = track.histograms.map((each, at) => ({ ...each, left: Math.max(start, edges[at][0]), right: Math.min(end, edges[at][1]) }));
  return placed.filter(({ left, right }) => left < right);
}

// The powers of ten that the chart covers: the same for both sides.
function decadeRange(layer, domain) {
  const sides = tracksOf().map((track, side) => layer.of[side] && [histogramsWithin(track, domain), layer.of[side]]).filter(Boolean);
  const [low = -1, high = 0] = d3.extent(sides.flatMap((side) => histogramCells(...side)), (cell) => cell.y);
  const limits = sides.flatMap((side) => dtypeLimits(...side)).flatMap(({ points }) => points.map(({ y }) => y));
  const near = limits.filter((y) => y > low - NEAR_DECADES && y < high + NEAR_DECADES);
  return d3.extent([low - 1, high + 2, ...near.flatMap((y) => [y - 1, y + 2])]);
}

function histogramChart(holder, layer, side) {
  const [track, series] = [tracksOf()[side], layer.of[side]];
  const heading = el("div.head", null, el("h3", null, ofSide(side, "Sizes of its entries"), el("span.muted", null, " (log scale)")));
  if (!series) return fill(holder, heading, remark("Not recorded."));
  const { domain, flags } = timeAxis(side);
  const histograms = histogramsWithin(track, domain);
  const [low, high] = decadeRange(layer, domain);
  const limits = dtypeLimits(histograms, series);
  const near = limits.filter(({ points }) => points.some(({ y }) => y > low && y < high));
  const spoiled = pointsOverTime(track.cells.nonfinite, track.columns, series).filter(({ x, y }) => y && x >= domain[0] && x <= domain[1]);
  const width = holder.clientWidth || 600;
  const innerWidth = width - CHART_MARGINS.marginLeft - CHART_MARGINS.marginRight;
  const chart = Plot.plot({
    width, height: 220, ...CHART_MARGINS, ariaLabel: "size of entries by step",
    x: { domain, label: null, ...stepTicks(domain, innerWidth) },
    y: {
      domain: [low, high], label: null,
      ticks: [...d3.ticks(low, high - (high - low) / 10, 5).filter(Number.isInteger), ...(spoiled.length ? [high] : [])],
      tickFormat: (y) => (y === high ? "NaN/inf" : power(y)),
    },
    opacity: { type: "sqrt", domain: [0, 1] },
    marks: [
      Plot.rect(histogramCells(histograms, series), {
        x1: "left", x2: "right", y1: "y", y2: (cell) => cell.y + 1, fill: SIDE_COLOURS[side], fillOpacity: "share",
        shapeRendering: "crispEdges", title: (cell) => `${percent(cell.share)} are from ${power(cell.y)} to ${power(cell.y + 1)}`, className: "cells",
      }),
      near.map(({ points, text }) => [
        Plot.line(points, { x: "x", y: "y", stroke: "var(--error)", clip: true }),
        Plot.text(points.slice(0, 1), { x: "x", y: "y", text: () => text, textAnchor: "start", dy: -7, fill: "var(--error)" }),
      ]),
      Plot.dot(spoiled, { x: "x", y: high, symbol: "times", stroke: "var(--error)", strokeWidth: 2 }),
      flagMarks(flags, domain, innerWidth),
    ],
  });
  const far = limits.filter((limit) => !near.includes(limit));
  const remarks = [
    "A stronger colour is a larger share of the entries that are not zero.",
    histograms.some(({ steps }) => steps[0] < steps[1]) && "Where steps share a column, it is that of the largest gradient.",
    far.length > 0 && `Far off the chart: ${far.map((limit) => limit.text).join("; ")}.`,
    series.kind !== "activation" && near.length > 0 && histograms.some((each) => each.scale !== 1) && "Lines are the limits over the loss scale.",
  ];
  fill(holder, heading, chart, el("div.legend", null, remarks.filter(Boolean).join(" ")));
}
