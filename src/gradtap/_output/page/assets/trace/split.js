"use strict";
// The chosen pass's gradient by term or by sample: a table of the parts, and the chosen part along the model.

const splitHeading = el("h2");
const splitViews = PAGE.sides.map((_, side) => ({
  head: el("div"),
  table: new SortableTable(`part-table-${side}`, "Parts of the gradient"),
  legend: el("div"),
  norms: el("div.part-norms", { id: `part-norms-${side}` }),
  cosines: el("div.part-cosines", { id: `part-cosines-${side}` }),
}));
const splitSection = el("section", { id: "split" },
  splitHeading,
  el("div.sides", null, splitViews.map(({ head, table, legend, norms, cosines }, side) =>
    el("div", { "data-side": side }, head, el("div.parts", null, el("div", null, table.node, legend), norms, cosines)))));

function splitOf(side, pass = selection.pass) {
  return PAGE.sides[side].passes.get(pass)?.split;
}

// Of all sides, so that a term has one colour.
function partNames(pass = selection.pass) {
  return [...new Set(PAGE.sides.flatMap((_, side) => splitOf(side, pass)?.parts.map((part) => part.name) ?? []))];
}

function splitTitle() {
  const kinds = new Set(PAGE.sides.map((_, side) => splitOf(side)?.by).filter(Boolean));
  return `Gradient ${[...kinds].map((by) => (by === "terms" ? "by term" : "by sample")).join(" and ")}`;
}

// A bar that starts at zero, on a scale that has room for all `shares`.
function shareCell(share, shares) {
  if (!Number.isFinite(share)) return "·";
  const x = d3.scaleLinear(d3.extent([0, ...shares.filter(Number.isFinite)]), [0, 100]);
  const bar = el(share < 0 ? "span.bar.against" : "span.bar", { style: `margin-left:${x(Math.min(0, share))}%;width:${Math.abs(x(share) - x(0))}%` });
  return [`${fixed(100 * share, 1)}%`, el("span.track", null, bar)];
}

function sizeColumns({ parts }) {
  const shares = parts.map((part) => parsed(part.share));
  const share = (part) => (Number.isFinite(part.share) ? part.share : null);
  return [{ name: "norm", value: (part) => parsed(part.norm) }, { name: "share", value: share, cell: (part) => shareCell(share(part), shares) }];
}

function termColumns(split, side) {
  const [{ parts }, names] = [split, partNames()];
  const cosineColumn = (other, at) => {
    const value = (part) => (part !== other && Number.isFinite(part.cosines[at]) ? part.cosines[at] : null);
    return { name: `cosine with ${other.name}`, value, cell: (part) => cosineSpan(value(part)) };
  };
  const isListed = (other) => parts.length > 1 && ((parts.length <= MOST_IN_READOUT && !HAS_TWO_SIDES) || other.name === selection.part);
  return [
    { name: "term", isText: true, value: (part) => parts.indexOf(part), cell: (part) => [swatch(termStyle(names.indexOf(part.name)).colour), part.name] },
    { name: "line", isText: true, value: (part) => part.site, cell: (part) => sourceLine(PAGE.sides[side].sites[part.site]) },
    { name: "value", value: (part) => parsed(part.value) },
    ...sizeColumns(split),
    ...parts.map(cosineColumn).filter((_, at) => isListed(parts[at])),
  ];
}

function sampleColumns(split) {
  return [
    { name: "sample", value: (part) => Number(part.name), cell: (part) => part.name },
    ...sizeColumns(split),
    { name: "largest in", isText: true, value: (part) => part.largestIn },
  ];
}

function layerAxis({ layers }) {
  const chosen = layers.indexOf(selection.layer);
  return {
    domain: [-0.6, layers.length - 0.4],
    chosen: chosen < 0 ? null : chosen,
    hasNames: true,
    height: 210,
    nameOf: (x) => layers[x],
    pick: (x, options) => select({ view: "split", layer: layers[x] }, options),
  };
}

function layerPoints(values) {
  return values.map((y, x) => ({ x, y: parsed(y) }));
}

function drawTermCharts({ norms, cosines }, split, chosen) {
  const names = partNames();
  const including = sharedRange(PAGE.sides.flatMap((_, side) => splitOf(side)?.parts.flatMap((part) => part.norms) ?? []));
  const curveOf = (part, points) => ({ name: part.name, ...termStyle(names.indexOf(part.name)), isBold: part === chosen, points });
  curveChart(norms, split.parts.map((part) => curveOf(part, layerPoints(part.norms))), { ...layerAxis(split), including, heading: "Each term's norm, by layer" });
  if (cosines.hidden) return;
  const withChosen = (part, at) => curveOf(part, layerPoints(chosen.layerCosines[at]).filter((point) => Number.isFinite(point.y)));
  curveChart(cosines, split.parts.map(withChosen).filter((curve) => !curve.isBold), {
    ...layerAxis(split),
    ...COSINE_AXIS,
    heading: `Cosine with ${chosen.name}, by layer`,
    absent: "It shares no layer with another term.",
    legend: el("span", null, COSINE_LEGEND),
  });
}

function drawSampleChart({ norms }, split, chosen, side) {
  const curves = [{ name: "the median sample", colour: "var(--faint)", isReference: true, points: layerPoints(split.median) }];
  const name = chosen?.name === "rest" ? "the rest" : `sample ${chosen?.name}`;
  if (chosen) curves.unshift({ name, colour: SIDE_COLOURS[side], points: layerPoints(chosen.norms) });
  curveChart(norms, curves, { ...layerAxis(split), heading: "Norm by layer", height: 300 });
}

function drawSplitOf(view, side) {
  const split = splitOf(side);
  const remarks = split?.remarks.map((text) => el("p.mark.warning", null, text)) ?? remark("This backward was not split.");
  fill(view.head, sideHeading(side), remarks);
  const body = view.norms.parentNode;
  body.hidden = !split?.parts.length;
  if (body.hidden) return;
  const isByTerm = split.by === "terms";
  const chosen = split.parts.find((part) => part.name === selection.part);
  body.dataset.by = split.by;
  view.cosines.hidden = !isByTerm || !chosen || split.parts.length < 2;
  view.table.show({
    rows: split.parts,
    columns: isByTerm ? termColumns(split, side) : sampleColumns(split),
    chosen,
    pick: (part, options) => select({ view: "split", part: part.name }, options),
  });
  const meaning = "share: how much of the whole gradient, along its direction, comes from this part. The shares sum to 100%; a negative one pulls against the rest.";
  fill(view.legend, el("p.legend", null, meaning, " Click a row to choose it."), split.notes.map((text) => el("p", null, text)));
  (isByTerm ? drawTermCharts : drawSampleChart)(view, split, chosen, side);
}

function drawSplit() {
  splitSection.hidden = PAGE.sides.every((_, side) => !splitOf(side));
  if (splitSection.hidden) return;
  fill(splitHeading, splitTitle());
  splitViews.forEach(drawSplitOf);
}
