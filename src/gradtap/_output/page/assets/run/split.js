"use strict";
// Over time: each term's norm and its conflict with the others, or the noise scale.

const splitHead = el("div");
const termCharts = PAGE.sides.map((_, side) => el("div.part-norms", { id: `part-norms-${side}` }));
const conflictCharts = PAGE.sides.map((_, side) => el("div.part-cosines", { id: `part-cosines-${side}` }));
const noiseChart = el("div.across", { id: "noise" });
const splitNotes = el("div");
const splitSection = el("section", { id: "split" }, splitHead, el("div.pair", null, termCharts, conflictCharts, noiseChart), splitNotes);

function splitCurves(track, kind) {
  return track?.split?.curves.filter((curve) => curve.kind === kind) ?? [];
}

// Of all sides, so that a term has one colour.
function termNames(optimizer = selection.optimizer) {
  return [...new Set(tracksOf(optimizer).flatMap((track) => splitCurves(track, "term").map((curve) => curve.name)))];
}

function splitTitle() {
  return termNames().length ? "Gradient by term" : "Noise scale";
}

// Two terms may be recorded in either order.
function cosinesWithChosen(track, name) {
  const isOfPair = (curve) => [[name, selection.part], [selection.part, name]].some(([a, b]) => curve.name === a && curve.other === b);
  return d3.sort(splitCurves(track, "conflict").filter(isOfPair).flatMap((curve) => curve.points), (point) => point.x);
}

function drawTermCharts(track, side) {
  const names = termNames();
  termCharts[side].hidden = !names.length;
  conflictCharts[side].hidden = names.length < 2;
  if (!names.length) return;
  const terms = splitCurves(track, "term").map((curve) => ({ ...curve, ...termStyle(names.indexOf(curve.name)), isBold: curve.name === selection.part }));
  const including = sharedRange(tracksOf().flatMap((each) => splitCurves(each, "term")).flatMap((curve) => curve.points.map((point) => point.y)));
  curveChart(termCharts[side], terms, { ...timeAxis(side), including, heading: ofSide(side, "Each term's norm") });
  if (names.length < 2) return;
  const others = terms.filter((term) => !term.isBold).map((term) => ({ ...term, points: cosinesWithChosen(track, term.name) }));
  curveChart(conflictCharts[side], others, {
    ...timeAxis(side),
    ...COSINE_AXIS,
    heading: ofSide(side, `Cosine with ${selection.part}`),
    legend: el("span", null, COSINE_LEGEND),
  });
}

function drawNoise(tracks) {
  const curvesOf = (kind, name) => sideCurves((side) => splitCurves(tracks[side], kind)[0]?.points ?? [])
    .map((curve, side) => ({ ...curve, name: ofSide(side, name, " ") }));
  const batches = curvesOf("samples", "samples in a step").map((curve) => ({ ...curve, colour: "var(--faint)", isReference: true }));
  noiseChart.hidden = !batches.some((curve) => curve.points.length);
  if (noiseChart.hidden) return;
  curveChart(noiseChart, [...curvesOf("noise_scale", "noise scale"), ...batches], { ...timeAxis(), including: [0], heading: "In samples, smoothed" });
}

function drawSplit() {
  const [tracks, names] = [tracksOf(), termNames()];
  splitSection.hidden = !tracks.some((track) => track?.split);
  if (splitSection.hidden) return;
  const sentences = (field, tag) => tracks.map((track, side) => track?.split?.[field].map((text) => el(tag, null, ofSide(side, text))));
  const choose = (part) => select({ view: "split", part });
  fill(
    splitHead,
    el("h2", null, splitTitle()),
    sentences("remarks", "p.mark.warning"),
    names.length > 2 && el("div.controls", null, chooser("Term", "choose-term", d3.zip(names, names), selection.part, choose)));
  fill(splitNotes, sentences("notes", "p"));
  tracks.forEach(drawTermCharts);
  drawNoise(tracks);
}
