"use strict";
// What the tree says of each call.

const OUTPUT_SIDES = ["grad_output", "tap"];
const DETAIL_IN_SIGHT = 280; // pixels of the explanation that a click must show

// By pass and by the node's key: how far apart A and B are.
const APART = d3.rollup(PAGE.difference?.apart ?? [], ([pair]) => parsed(pair[3]), ([pass]) => pass, ([, address, isTap]) => keyOf(address, isTap));

let barScale;
let flaggedNodes;

function totalOf(row, statistic, sides) {
  const entries = row.entries.filter((entry) => entry.stats && (!sides || sides.includes(entry.side)));
  return d3.sum(entries, (entry) => entry.stats[statistic]);
}

function typeCell(node) {
  const [a, b] = PAGE.sides.map((_, side) => node.of[side]?.type);
  let text = a;
  if (HAS_TWO_SIDES && a !== b) {
    if (a && b) text = `A: ${a}, B: ${b}`;
    else text = `${a ?? b}, only in ${a ? "A" : "B"}`;
  }
  const level = flaggedNodes.get(node);
  return el("span", { title: text }, level && el(`span.badge.${level}`, { title: "A finding is about this call" }, "⚑"), text);
}

function barCell(node) {
  const norm = rowOf(node, 0)?.norm;
  return isPositive(norm) && el("span.bar", { style: `width:${barScale(norm)}px` });
}

function apartCell(node) {
  const distance = APART.get(selection.pass)?.get(node.key);
  if (distance == null) return "·";
  return distance <= PAGE.difference.tolerance ? "=" : el("span.bad", null, number(distance));
}

function gainColumns() {
  return sideColumns("gain", (node, side) => rowOf(node, side)?.gain).map((column, side) => ({
    ...column,
    cell(node) {
      const isRewritten = passOf(side)?.rewrites.some((rewrite) => rewrite.call === node.of[side]);
      return [column.cell(node), isRewritten && el("span", { title: "rewritten by a hook" }, " ★")];
    },
  }));
}

function shareOfZeros(node, side) {
  const row = rowOf(node, side);
  return row && totalOf(row, "zeros", OUTPUT_SIDES) / totalOf(row, "numel", OUTPUT_SIDES);
}

function spoiledCell(node, side) {
  const row = rowOf(node, side);
  const entries = row && totalOf(row, "nonfinite");
  return el(entries ? "span.bad" : "span", null, whole(entries));
}

function pickCall(node, options) {
  select({ view: "call", call: node.key, op: null }, options);
  const detail = document.getElementById("detail");
  const isStacked = detail.getBoundingClientRect().top > tree.box.getBoundingClientRect().top;
  if (isStacked || detail.getBoundingClientRect().top < 0) bringIntoSight(detail, DETAIL_IN_SIGHT);
}

const tree = new Tree([
  { name: "module", style: "type", cell: typeCell },
  ...sideColumns("grad out", (node, side) => rowOf(node, side)?.norm),
  HAS_TWO_SIDES ? { name: "apart", cell: apartCell } : { name: "", style: "bars", cell: barCell },
  ...gainColumns(),
  ...sideColumns("zeros", shareOfZeros).map((column) => ({ ...column, cell: (node) => percent(column.value(node)) })),
  ...sideColumns("NaN/inf", () => null).map((column, side) => ({ ...column, cell: (node) => spoiledCell(node, side) })),
], pickCall);

const callList = el("div", { id: "call-list" },
  el("h2", null, "Calls"),
  tree.node,
  el("p.legend", null,
    "grad out: the norm of the gradient at the call's output. gain: the norm at its input over that. zeros: of grad out. ",
    "NaN/inf: entries, in all of the call's gradients.",
    HAS_TWO_SIDES && " apart: a rough estimate of the norm of A − B over the larger norm, in the gradient that differs most."));

function drawCalls() {
  const norms = [...(passOf(0)?.rows.values() ?? [])].map((row) => row.norm);
  const [least = 1, most = 1] = d3.extent(norms.filter(isPositive));
  barScale = d3.scaleLog([Math.min(least, most / 100), most], [2, 48]);
  flaggedNodes = new Map(findingsAtCalls().toReversed().map((finding) => [callOf(finding).node, finding.severity]));
  tree.show(chosenNode());
}
