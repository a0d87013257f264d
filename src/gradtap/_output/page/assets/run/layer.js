"use strict";
// The chosen layer over time.

const layerHeading = el("h2");
const layerCurve = el(HAS_TWO_SIDES ? "div.across" : "div", { id: "curve" });
const layerHistograms = PAGE.sides.map(() => el("div.chart.histogram"));
const layerSection = el("section", { id: "layer" }, layerHeading, el("div.pair", null, layerCurve, layerHistograms));

function drawLayerCurve() {
  const [layer, tracks] = [chosenLayer(), tracksOf()];
  layerSection.hidden = !layer;
  if (!layer) return;
  const { name } = MEASURES[selection.measure];
  const curves = sideCurves((side) => pointsOverTime(tracks[side]?.cells[selection.measure], tracks[side]?.columns, layer.of[side]));
  fill(layerHeading, `${layer.label}: `, el("span.muted", null, KINDS[selection.kind]));
  curveChart(layerCurve, curves, {
    ...timeAxis(),
    heading: name[0].toUpperCase() + name.slice(1),
    absent: "It ran, but no gradient was recorded at its output.",
    height: 220,
    nameOf: (x) => sampleText(x),
  });
}

function drawLayerHistograms() {
  const layer = chosenLayer();
  if (layer) layerHistograms.forEach((holder, side) => histogramChart(holder, layer, side));
}
