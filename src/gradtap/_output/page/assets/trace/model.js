"use strict";
// Reads a trace's data, and merges the calls of two traces into one tree.

const STATISTICS = ["numel", "mean", "var", "norm", "absmax", "zeros", "nonfinite"];
const OUTSIDE = -1; // in place of a call's id: the code outside all calls that are shown

function readStatistics(list) {
  return Object.fromEntries(STATISTICS.map((name, at) => [name, parsed(list[at])]));
}

function readCalls(side) {
  const calls = side.calls.map(([address, type, parent, kind, lastOp], id) => ({ id, address, type: side.texts[type], parent, kind, lastOp, children: [] }));
  const type = side.hasAllCalls ? "outside the model" : "outside these calls";
  calls[OUTSIDE] = { id: OUTSIDE, address: "(loss)", type, kind: "outside", parent: null, children: [] };
  for (const call of calls) {
    call.parent = call.parent === OUTSIDE ? null : calls[call.parent];
    call.parent?.children.push(call);
  }
  for (const call of calls.toReversed()) {
    if (call.parent) call.parent.lastOp = Math.max(call.parent.lastOp, call.lastOp);
  }
  return calls;
}

function readPass(side, pass) {
  const readEntry = ([which, key, value, found]) => ({
    side: which, key, value, unknown: typeof found === "string" ? found : null, stats: typeof found === "string" ? null : readStatistics(found),
  });
  const rows = Object.entries(pass.rows).map(([id, [norm, gain, entries]]) =>
    [Number(id), { norm: parsed(norm), gain: parsed(gain), entries: entries.map(readEntry) }]);
  return {
    ...pass,
    site: side.sites[pass.site],
    rows: new Map(rows),
    parameters: pass.parameters.map(([name, share, stats]) => ({ name: side.texts[name], share: parsed(share), ...readStatistics(stats) })),
    ...readMoves(side, pass),
  };
}

function readMoves({ texts, sites, calls }, pass) {
  const readOp = ([op, name, owner, site, call]) => ({ op, name: texts[name], owner: texts[owner], site: sites[site], call: calls[call] });
  const moves = pass.moves.map(([op, position, role, reason, received, takes, sent, spoiled]) => ({
    ...readOp(op), position, role: texts[role], reason: texts[reason], received: parsed(received), takes, spoiled,
    sent: sent.map(([value, norm, parameter]) => ({ value, norm: parsed(norm), parameter: texts[parameter] })),
  }));
  const forks = Object.entries(pass.forks).map(([value, [name, namedAs, total, reason, uses, shares]]) => ({
    value: Number(value), name: texts[name], namedAs, total: parsed(total), reason: texts[reason], uses,
    shares: shares.map(([op, norm]) => ({ ...readOp(op), norm: parsed(norm) })),
  }));
  const uses = moves.flatMap((move) => move.sent.map((flow) => [flow.value, move]));
  return {
    moves,
    forks: new Map(forks.map((fork) => [fork.value, fork])),
    rewrites: pass.rewrites.map(([call, position, hook, site, which, text]) => ({ call: calls[call], position, hook, site: sites[site], which, text })),
    producers: new Map(moves.flatMap((move) => move.takes.map((value) => [value, move]))),
    consumers: d3.rollup(uses, (group) => group.map(([, move]) => move), ([value]) => value),
  };
}

for (const side of PAGE.sides) {
  side.calls = readCalls(side);
  side.passes = new Map(side.passes.map((pass) => [pass.number, readPass(side, pass)]));
}

// A call, or a node, with all that are inside it.
function descendants(outer) {
  const found = [outer];
  for (const each of found) for (const child of each.children) found.push(child);
  return found;
}

// What the selection calls it. A tap may have a module's name.
function keyOf(address, isTap) {
  return isTap ? `tap ${address}` : title(address);
}

// A node stands for the calls that have one address: `node.of[side]` is that side's, if it has one. Calls that only B
// has come after the one that they follow there.
const NODES = new Map();
const TOP = { children: [], depth: -1 };

function mergeCalls(calls, side) {
  const lastChild = new Map();
  for (const call of [...calls, calls[OUTSIDE]]) {
    let key = keyOf(call.address, call.kind === "tap");
    while (NODES.get(key)?.of[side]) key += "'";
    const parent = call.parent?.node ?? TOP;
    if (!NODES.has(key)) {
      const node = { key, address: call.address, kind: call.kind, of: [], parent, depth: parent.depth + 1, children: [] };
      const place = side === 0 ? parent.children.length : parent.children.lastIndexOf(lastChild.get(parent)) + 1;
      parent.children.splice(place, 0, node);
      NODES.set(key, node);
    }
    call.node = NODES.get(key);
    call.node.of[side] = call;
    if (call.node.parent === parent) lastChild.set(parent, call.node);
  }
}

PAGE.sides.forEach((side, at) => mergeCalls(side.calls, at));

const PASS_NUMBERS = d3.sort(new Set(PAGE.sides.flatMap((side) => [...side.passes.keys()])));

function passOf(side) {
  return PAGE.sides[side].passes.get(selection.pass);
}

function rowOf(node, side) {
  return passOf(side)?.rows.get(node.of[side]?.id);
}

function chosenNode() {
  return NODES.get(selection.call);
}

// In the chosen pass, those whose evidence is a call or an op.
function findingsAtCalls() {
  return PLACED_FINDINGS.filter(({ evidence }) => evidence.view === "call" && evidence.pass === selection.pass);
}

function callOf(finding) {
  return PAGE.sides[finding.side].calls[finding.evidence.call];
}

function partingNode() {
  const { first, firstIsTap } = PAGE.difference ?? {};
  return first == null ? undefined : NODES.get(keyOf(first, firstIsTap));
}
