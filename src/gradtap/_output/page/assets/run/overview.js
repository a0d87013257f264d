"use strict";
// The curves of every step: the loss, the gradient's norm before and after clipping, and the learning rate.

const overviewCharts = Object.fromEntries(["loss", "norm", "applied", "rate"].map((id) => [id, el("div", { id })]));
const overviewSection = el("section.pair", { id: "overview" },
  overviewCharts.loss, overviewCharts.norm, overviewCharts.rate, overviewCharts.applied);

function rateCurves() {
  return tracksOf().flatMap((track, side) => (track?.rates ?? []).map(({ groups, points }, at, all) => ({
    name: ofSide(side, all.length > 1 && `group ${groups}`, " "),
    colour: all.length > 1 ? PART_COLOURS[at] : SIDE_COLOURS[side],
    isDashed: side > 0,
    points,
  })));
}

function drawOverview() {
  const tracks = tracksOf();
  const curvesOf = (name) => sideCurves((side) => tracks[side]?.[name] ?? []);
  const axis = timeAxis();
  curveChart(overviewCharts.loss, curvesOf("loss"), { ...axis, heading: "Loss", height: 170 });
  curveChart(overviewCharts.norm, curvesOf("norm"), { ...axis, heading: "Gradient norm before clipping", height: 170 });
  curveChart(overviewCharts.rate, rateCurves(), { ...axis, heading: "Learning rate", height: 115, isLinear: true, including: [0] });
  curveChart(overviewCharts.applied, curvesOf("applied"), { ...axis, heading: "Gradient norm as applied", height: 115 });
}
