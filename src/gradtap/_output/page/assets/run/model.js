"use strict";
// Reads a run's data. A track is one optimizer's steps on one side, and a series one tensor's numbers in it.

const MISSING = -1; // in a table's cell
const NO_OPTIMIZER = -1;
const KINDS = {
  grad_output: "gradient at the output",
  grad_input: "gradient at the input",
  activation: "activation",
  param_grad: "parameter's gradient",
  update: "update, relative to the weight",
  tap: "gradient at a tap",
};
const MEASURES = {
  norm: { name: "norm", short: "norm" },
  rms: { name: "typical entry (RMS)", short: "RMS" },
  absmax: { name: "largest entry", short: "largest" },
  zeros: { name: "share of zeros", short: "zeros", format: percent },
  nonfinite: { name: "count of NaN and inf", short: "NaN/inf", format: whole },
};

function unpack(text) {
  const raw = atob(text);
  const bytes = new Uint8Array(raw.length);
  for (let at = 0; at < raw.length; at++) bytes[at] = raw.charCodeAt(at);
  return new Float32Array(bytes.buffer);
}

function readPoints(pairs) {
  return pairs.map(([x, y]) => ({ x, y: parsed(y) }));
}

function mapValues(object, change) {
  return Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value)]));
}

function readTrack(track) {
  return {
    ...track,
    loss: readPoints(track.loss),
    norm: readPoints(track.norm),
    applied: readPoints(track.applied),
    rates: track.rates.map(({ groups, points }) => ({ groups, points: readPoints(points) })),
    split: track.split && { ...track.split, curves: track.split.curves.map(([kind, name, other, points]) => ({ kind, name, other, points: readPoints(points) })) },
    cells: mapValues(track.cells, unpack),
    series: track.series.map(([name, kind, key, dtype, learns], place) => ({ name, kind, key, dtype, learns, place })),
    ranks: track.ranks.map((rank) => ({ ...rank, norm: unpack(rank.norm), curves: mapValues(rank.curves, readPoints) })),
  };
}

for (const side of PAGE.sides) {
  side.tracks = new Map(side.tracks.map((track) => [track.optimizer ?? NO_OPTIMIZER, readTrack(track)]));
}

const OPTIMIZERS = d3.sort(new Set(PAGE.sides.flatMap((side) => [...side.tracks.keys()])));

// One for each side, or undefined where a side lacks that optimizer.
function tracksOf(optimizer = selection.optimizer) {
  return PAGE.sides.map((side) => side.tracks.get(optimizer));
}

// A module's output comes after those of the modules inside it.
function inOrderOfEnding(layers) {
  const [done, open] = [[], []];
  const byName = d3.group(layers, (layer) => layer.name);
  const holds = (outer, inner) => !outer || inner.startsWith(`${outer}.`);
  for (const name of byName.keys()) {
    while (open.length && !holds(open.at(-1), name)) done.push(open.pop());
    open.push(name);
  }
  return [...done, ...open.reverse()].flatMap((name) => byName.get(name));
}

// A module that ran but got no gradient has a row among the gradients too, which is then blank.
function seriesOfKind(track, kind) {
  const own = track.series.filter((series) => series.kind === kind);
  if (kind !== "grad_output") return own;
  const byName = d3.group(own, (series) => series.name);
  const ran = track.series.filter((series) => series.kind === kind || series.kind === "activation");
  return [...d3.group(ran, (series) => series.name)].flatMap(([name, [{ key }]]) => byName.get(name) ?? [{ name, key, isBlank: true }]);
}

// A layer stands for the series that have one name: `layer.of[side]` is that side's, if it has one. Those that only B
// has come after the one that they follow there.
function mergeLayers(tracks, kind) {
  const layers = [];
  const byId = new Map();
  tracks.forEach((track, side) => {
    let last = null;
    for (const series of track ? seriesOfKind(track, kind) : []) {
      const id = JSON.stringify([series.name, series.key]);
      if (!byId.has(id)) {
        byId.set(id, { name: series.name, key: series.key, of: [] });
        layers.splice(layers.lastIndexOf(last) + 1, 0, byId.get(id));
      }
      last = byId.get(id);
      if (!series.isBlank) last.of[side] = series;
    }
  });
  const totals = d3.rollup(layers, (all) => all.length, (layer) => layer.name);
  for (const layer of layers) layer.label = title(layer.name) + (totals.get(layer.name) > 1 ? ` [${layer.key}]` : "");
  const ordered = ["grad_output", "activation"].includes(kind) ? inOrderOfEnding(layers) : layers;
  return ordered.map((layer, place) => Object.assign(layer, { place }));
}

const mergedLayers = new Map();

function layersOf(kind = selection.kind, optimizer = selection.optimizer) {
  const key = `${optimizer} ${kind}`;
  if (!mergedLayers.has(key)) mergedLayers.set(key, mergeLayers(tracksOf(optimizer), kind));
  return mergedLayers.get(key);
}

function kindsOf(optimizer = selection.optimizer) {
  return Object.keys(KINDS).filter((kind) => layersOf(kind, optimizer).length);
}

function chosenLayer() {
  return layersOf().find((layer) => title(layer.name) === selection.call && layer.key === selection.entry);
}

function pickLayer(layer, options, changes) {
  select({ call: title(layer.name), entry: layer.key, ...changes }, options);
}

// A series' row of a table that has these columns.
function cellsOf(table, columns, series) {
  return table.subarray(series.place * columns.length, (series.place + 1) * columns.length);
}

function pointsOverTime(table, columns, series) {
  if (!series) return [];
  const points = Array.from(cellsOf(table, columns, series), (y, at) => ({ x: columns[at][0], end: columns[at][1], y }));
  return points.filter((point) => point.y !== MISSING);
}

// The column of the sampled step that is nearest to a step, or null. Of two runs, one may not have come that far.
function columnAt(track, step) {
  if (!track?.columns.length || (HAS_TWO_SIDES && (step < track.steps[0] || step > track.steps[1]))) return null;
  const distance = ([first, last]) => Math.max(0, first - step, step - last + 0.5);
  return d3.minIndex(track.columns, distance);
}

function cellAt(track, measure, series, column) {
  if (!series || column == null) return null;
  const cell = track.cells[measure][series.place * track.columns.length + column];
  return cell === MISSING ? null : cell;
}

function stepsText([first, last]) {
  return first === last ? `step ${whole(first)}` : `peak of steps ${whole(first)} to ${whole(last)}`;
}

// Names the sampled step that starts at x, on whichever side has one.
function sampleText(x, columns = tracksOf().flatMap((track) => track?.columns ?? [])) {
  return stepsText(columns.find(([first, last]) => first <= x && x <= last) ?? [x, x]);
}
