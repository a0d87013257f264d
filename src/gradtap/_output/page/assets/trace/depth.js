"use strict";
// The chart of the gradient's size along the model. Each point is the gradient at one layer's output.

const depthChart = el("div", { id: "depth" });
const zoomButton = el("button", { id: "reset-zoom", onclick: () => select({ from: null, to: null }) }, "Show all layers");

function isReached(node, side) {
  return rowOf(node, side)?.norm != null;
}

// A layer is a call that a gradient reached, with no such call inside it on some side. They are in the order in which
// they end.
function layersOfPass() {
  const isLayer = (node) => node.of.some((call, side) =>
    call && isReached(node, side) && !call.children.some((child) => child.kind !== "tap" && isReached(child.node, side)));
  const backwards = [];
  const pending = [...TOP.children];
  while (pending.length) {
    const node = pending.pop();
    backwards.push(node);
    for (const child of node.children) pending.push(child);
  }
  return backwards.reverse().filter(isLayer);
}

// Between the points on either side of a call's ops, or null if no layer is in it.
function spanOfCall(layers, node) {
  const within = new Set(descendants(node));
  const first = layers.findIndex((layer) => within.has(layer));
  const last = layers.findLastIndex((layer) => within.has(layer));
  if (first < 0) return null;
  return first === last ? { x: first - 0.5 } : { x: first - 0.5, end: last + 0.5 };
}

// An op stands after the last layer that had ended when it ran.
function spanOfOp(layers, side, op) {
  const hasEnded = ({ of: { [side]: call } }) => call && call.lastOp >= 0 && call.lastOp < op;
  return { x: layers.findLastIndex(hasEnded) + 0.5 };
}

function depthFlags(layers) {
  const flags = [];
  const parting = partingNode();
  if (parting && [null, selection.pass].includes(PAGE.difference.pass)) {
    flags.push({ ...spanOfCall(layers, parting), text: "they part here", level: "parting" });
  }
  for (const finding of findingsAtCalls()) {
    const { op } = finding.evidence;
    const span = op == null ? spanOfCall(layers, callOf(finding).node) : spanOfOp(layers, finding.side, op);
    flags.push({ ...span, text: ofSide(finding.side, finding.kind), level: finding.severity, isShown: finding === shownFinding() });
  }
  return flags.filter((flag) => flag.x != null);
}

function pickLayer(node, options) {
  select({ view: "arrival", call: node.key, op: null }, options);
  if (!options?.isSmallStep) bringIntoSight(document.getElementById("detail"), DETAIL_IN_SIGHT);
}

function drawDepth() {
  const layers = layersOfPass();
  const curves = sideCurves((side) => layers.map((layer, x) => ({ x, y: rowOf(layer, side)?.norm })).filter((point) => point.y != null));
  const isZoomed = selection.from != null && selection.from < layers.length;
  const [first, last] = isZoomed ? [selection.from, Math.min(selection.to, layers.length - 1)] : [0, layers.length - 1];
  const chosen = layers.indexOf(chosenNode());
  zoomButton.hidden = !isZoomed;
  curveChart(depthChart, curves, {
    heading: "Norm of the gradient at each layer's output",
    absent: "This backward reached no call.",
    height: 220,
    domain: [first - 0.6, last + 0.6],
    flags: depthFlags(layers),
    chosen: chosen < 0 ? null : chosen,
    hasNames: true,
    marksSmallest: true,
    nameOf: (x) => layers[x].key,
    pick: (x, options) => pickLayer(layers[x], options),
    zoom: (from, to) => from < to && select({ from: Math.max(0, from), to }),
    legend: el("span", null, "The gradient runs from right to left: a steady fall is vanishing, a rise exploding. Click a point to see why; drag to zoom."),
  });
}
