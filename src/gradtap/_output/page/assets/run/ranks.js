"use strict";
// Each rank's own curve of one quantity, with the chosen rank in front.

const RANK_QUANTITIES = {
  loss: "Loss",
  norm: "Gradient norm",
  lr: "Learning rate",
  input: "Size of the input (RMS)",
  activation: "Largest norm of an activation",
  grad_output: "Largest norm of a layer's gradient, before it is reduced",
  weights: "Widest relative gap of a weight's norm to the first rank's",
  layer: "Norm at the chosen layer",
};

const rankControls = el("div.controls");
const rankCharts = PAGE.sides.map(() => el("div.ranks"));
const rankTable = new SortableTable("rank-table", "Ranks at the chosen step");
const rankSection = el("section", { id: "ranks" }, el("h2", null, "Ranks"), rankControls, el("div.pair", null, rankCharts, rankTable.node));

function ranksOf(optimizer = selection.optimizer) {
  return d3.sort(new Set(tracksOf(optimizer).flatMap((track) => track?.ranks.map(({ rank }) => rank) ?? [])));
}

function rankPoints(own, side) {
  if (!own) return [];
  if (selection.quantity === "layer") return pointsOverTime(own.norm, own.columns, chosenLayer()?.of[side]);
  return own.curves[selection.quantity] ?? [];
}

function drawRankChart(holder, side) {
  const ranks = tracksOf()[side]?.ranks ?? [];
  const colourOf = (rank, at) => {
    if (ranks.length <= PART_COLOURS.length) return PART_COLOURS[at];
    return rank === selection.rank ? "var(--error)" : "var(--muted)";
  };
  const curves = ranks.map((own, at) => ({
    name: `rank ${own.rank}`,
    colour: colourOf(own.rank, at),
    isBold: own.rank === selection.rank,
    isUnlisted: own.rank !== selection.rank && ranks.length > PART_COLOURS.length,
    points: rankPoints(own, side),
  }));
  const isOfLayer = selection.quantity === "layer";
  const heading = isOfLayer ? `Norm at ${chosenLayer()?.label}` : RANK_QUANTITIES[selection.quantity];
  const axis = timeAxis(side);
  curveChart(holder, d3.sort(curves, (curve) => curve.isBold), {
    ...axis,
    heading: ofSide(side, heading),
    absent: ranks.length ? "Not recorded." : "It ran on one rank.",
    height: 240,
    nameOf: isOfLayer ? (x) => sampleText(x, ranks[0].columns) : axis.nameOf,
  });
}

// For each side: every rank's point at the recorded step that is nearest to the chosen one.
function rankColumn(side) {
  const points = new Map((tracksOf()[side]?.ranks ?? []).map((own) => [own.rank, rankPoints(own, side)]));
  const step = nearest(d3.sort(new Set([...points.values()].flat().map((point) => point.x))), selection.step);
  const ranks = ranksOf();
  const values = ranks.map((rank) => points.get(rank)?.find((point) => point.x === step)?.y);
  const texts = toldApart(values, 1e-5);
  return {
    name: step == null ? "" : `at step ${whole(step)}`,
    side: HAS_TWO_SIDES ? side : null,
    value: ({ at }) => values[at],
    cell: ({ at }) => numberSpan(values[at], texts[at]),
  };
}

function drawRanks() {
  const rows = ranksOf().map((rank, at) => ({ rank, at }));
  rankSection.hidden = !rows.length;
  if (!rows.length) return;
  const choose = (quantity) => select({ view: "ranks", quantity });
  fill(rankControls, chooser("Each rank's own", "choose-quantity", Object.entries(RANK_QUANTITIES), selection.quantity, choose));
  rankCharts.forEach(drawRankChart);
  rankTable.show({
    rows,
    columns: [{ name: "rank", isText: true, value: ({ rank }) => rank, cell: ({ rank }) => `rank ${rank}` }, ...PAGE.sides.map((_, side) => rankColumn(side))],
    chosen: rows.find(({ rank }) => rank === selection.rank),
    pick: ({ rank }, options) => select({ view: "ranks", rank }, options),
  });
}
