"use strict";
// Cuts the steps of one flow out of a pass. Their order and their names are those of `PassIndex.path` in explain.py.
//
// An extent is the part of a pass that a flow covers: its `moves`, the `calls` whose hooks it shows, the entries at
// which it `starts` and `ends`, and the values whose `forks` it shows, or null for all.

const LONG_NAME = 20; // a call with a name this long doesn't repeat it in each step
const MOST_ARRIVING_OPS = 6;

function entriesOf(pass, call, ...sides) {
  return pass.rows.get(call.id)?.entries.filter((entry) => sides.includes(entry.side)) ?? [];
}

// The ops that the gradient came through on its way to some values. `goesPast` says whether to look beyond one.
function movesBefore(pass, values, goesPast) {
  const found = new Set();
  const pending = [...values];
  for (const value of pending) {
    for (const move of pass.consumers.get(value) ?? []) {
      if (found.has(move)) continue;
      found.add(move);
      if (goesPast(move, found)) pending.push(...move.takes);
    }
  }
  return { moves: pass.moves.filter((move) => found.has(move)), forks: new Set(pending) };
}

// The ops inside a call, or between the loss and a tap.
function extentOf(pass, call) {
  const outer = call.address.length >= LONG_NAME ? call.address : "";
  if (call.kind === "tap") {
    const ends = entriesOf(pass, call, "tap");
    const { moves, forks } = movesBefore(pass, ends.map((entry) => entry.value), () => true);
    return { call, outer, moves, forks, calls: new Set([call, ...moves.map((move) => move.call)]), starts: [], ends, isInside: true };
  }
  const calls = new Set(descendants(call));
  const moves = pass.moves.filter((move) => calls.has(move.call));
  const [starts, ends] = [entriesOf(pass, call, "grad_output"), entriesOf(pass, call, "grad_input")];
  return { call, outer, moves, forks: null, calls, starts, ends, isInside: true };
}

// The ops that made the gradient at a call's output what it is: those from the next layer to here.
function arrivalOf(pass, call) {
  const ends = entriesOf(pass, call, "grad_output");
  const isOfALayer = (move) => move.call.id !== OUTSIDE && !move.call.children.length;
  const opsAmong = (found) => [...found].filter((move) => move.role === "op").length;
  const goesPast = (move, found) => move.role !== "op" || (!isOfALayer(move) && opsAmong(found) < MOST_ARRIVING_OPS);
  const { moves, forks } = movesBefore(pass, ends.map((entry) => entry.value), goesPast);
  return { call, outer: "", moves, forks, calls: new Set(moves.map((move) => move.call).filter((other) => other !== call)), starts: [], ends };
}

// Each step is {move}, {fork} or {rewrite}. An op that only rearranges the gradient is left out, unless `isKept`.
function pathOf(pass, extent, isKept) {
  const waiting = d3.rollup(extent.moves.flatMap((move) => move.sent), (flows) => flows.length, (flow) => flow.value);
  const rewrites = d3.sort(pass.rewrites.filter((rewrite) => extent.calls.has(rewrite.call)), (rewrite) => rewrite.position);
  const steps = [];
  let nextRewrite = 0;
  for (const move of extent.moves) {
    while (rewrites[nextRewrite]?.position <= move.position) steps.push({ rewrite: rewrites[nextRewrite++] });
    if (move.role === "op" || isKept(move)) steps.push({ move });
    // A fork is shown once the last of its consumers has sent its share.
    for (const { value } of move.sent) {
      waiting.set(value, waiting.get(value) - 1);
      if (pass.forks.has(value) && !waiting.get(value) && (extent.forks?.has(value) ?? true)) steps.push({ fork: pass.forks.get(value) });
    }
  }
  return [...steps, ...rewrites.slice(nextRewrite).map((rewrite) => ({ rewrite }))];
}

// Puts one step, {inner}, in place of those of each inner call that has several ops. Hooks stay in sight.
function foldInnerCalls(pass, extent, steps, isKept) {
  const { call } = extent;
  const inners = call.kind === "tap" ? [...new Set([...extent.calls].map(outermostOf))] : call.children;
  const innerOf = new Map(inners.flatMap((inner) => descendants(inner).map((each) => [each, inner])));
  const opsIn = d3.group(steps.filter((step) => step.move), (step) => innerOf.get(step.move.call));
  const canFold = (inner) => inner && inner.id !== OUTSIDE && opsIn.get(inner)?.length > 1 && !opsIn.get(inner).some((step) => isKept(step.move));
  const folds = new Map(inners.filter(canFold).map((inner) => [inner, { inner }]));
  const foldOf = (move) => folds.get(innerOf.get(move.call));
  const folded = new Set();
  for (const step of steps) {
    if (step.move) folded.add(foldOf(step.move) ?? step);
    else if (step.rewrite) folded.add(step);
    else if (!isEnclosed(pass.consumers.get(step.fork.value), foldOf)) folded.add(step);
  }
  return { steps: [...folded], foldOf };
}

function isEnclosed(moves, foldOf) {
  return moves.every((move) => foldOf(move) && foldOf(move) === foldOf(moves[0]));
}

function outermostOf(call) {
  while (call.parent) call = call.parent;
  return call;
}
