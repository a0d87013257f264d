"use strict";
// All layers at the chosen step: as a table that sorts, and as a curve along the model.

const layerTable = new SortableTable("layer-table", "Layers at the chosen step");
const layersHeading = el("h2");
const layersNote = el("span.muted");
const depthChart = el("div", { id: "depth" });
let layerQuery = "";

const layersSection = el("section", { id: "at-step" },
  layersHeading,
  el(HAS_TWO_SIDES ? "div.stacked" : "div.beside", null,
    el("div", null,
      el("div.controls", null, searchBox("search", "Search: 7 attention, **.mlp", (query) => {
        layerQuery = query;
        drawLayerTable();
      }), layersNote),
      layerTable.node),
    depthChart));

function chosenColumns() {
  return tracksOf().map((track) => columnAt(track, selection.step));
}

// Which sampled step each side's numbers are from.
function chosenSamplesText() {
  const tracks = tracksOf();
  const texts = chosenColumns().map((column, side) => (column == null ? "no such step" : stepsText(tracks[side].columns[column])));
  return new Set(texts).size === 1 ? texts[0] : texts.map((text, side) => ofSide(side, text)).join(", ");
}

function isChosenStepSampled() {
  return tracksOf().some((track) => track?.columns.some(([first, last]) => first <= selection.step && selection.step <= last));
}

function layerNameCell(layer) {
  const isBlank = !layer.of.some(Boolean);
  return [dotted(layer.label), isBlank && el("span.muted", null, " no gradient recorded")];
}

function drawLayerTable() {
  const [tracks, columns] = [tracksOf(), chosenColumns()];
  const statistics = Object.entries(MEASURES).flatMap(([measure, { short, format }]) =>
    sideColumns(short, (layer, side) => cellAt(tracks[side], measure, layer.of[side], columns[side]), format));
  layersSection.hidden = !layersOf().length;
  fill(layersHeading, `All layers, ${chosenSamplesText()}: `, el("span.muted", null, KINDS[selection.kind]));
  fill(layersNote, isChosenStepSampled() ? "Click a heading to sort." : `Step ${whole(selection.step)} was not sampled; this is the nearest that was.`);
  layerTable.show({
    rows: search(layersOf(), layerQuery, (layer) => [layer.label]),
    columns: [{ name: "layer", isText: true, value: (layer) => layer.place, cell: layerNameCell }, ...statistics],
    chosen: chosenLayer(),
    pick: (layer, options) => pickLayer(layer, options, { view: "table" }),
  });
}

function drawDepth() {
  const [tracks, columns] = [tracksOf(), chosenColumns()];
  const layers = layersOf("grad_output").filter((layer) => layer.of.some((series) => series?.learns));
  const pointsAt = (side, column) => layers
    .map((layer, x) => ({ x, y: cellAt(tracks[side], "norm", layer.of[side], column) }))
    .filter((point) => point.y != null);
  const curves = sideCurves((side) => pointsAt(side, columns[side]));
  if (!HAS_TWO_SIDES && columns[0] > 0) {
    curves[0].name = stepsText(tracks[0].columns[columns[0]]);
    curves.push({ name: stepsText(tracks[0].columns[0]), colour: "var(--faint)", isReference: true, points: pointsAt(0, 0) });
  }
  const chosen = layers.findIndex((layer) => title(layer.name) === selection.call);
  curveChart(depthChart, curves, {
    heading: "Gradient norm along the model",
    height: 260,
    domain: [-0.6, layers.length - 0.4],
    chosen: chosen < 0 ? null : chosen,
    hasNames: true,
    marksSmallest: true,
    nameOf: (x) => layers[x].label,
    pick: (x, options) => pickLayer(layers[x], options, { view: "depth", kind: "grad_output" }),
    legend: el("span", null, "At the outputs of the layers that learn. The input is on the left."),
  });
}
