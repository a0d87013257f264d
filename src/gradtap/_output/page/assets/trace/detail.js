"use strict";
// The chosen call: how the gradient came to it, its statistics, and the flow back through it.

const STATISTIC_NAMES = ["entries", "mean", "var", "norm", "largest", "zeros", "NaN/inf"];
const COUNTS = ["numel", "zeros", "nonfinite"];

const detail = el("div", { id: "detail" });

function statisticsTable(node, side) {
  const sameEntry = (entry, other) => rowOf(node, other)?.entries.find((each) => each.side === entry.side && each.key === entry.key);
  function cell(entry, name) {
    if (COUNTS.includes(name)) return el(name === "nonfinite" && entry.stats[name] ? "span.bad" : "span", null, whole(entry.stats[name]));
    const values = PAGE.sides.map((_, other) => (other === side ? entry : sameEntry(entry, other))?.stats?.[name]);
    return numberSpan(values[side], toldApart(values)[side]);
  }
  function row(entry) {
    const cells = entry.stats
      ? STATISTICS.map((name) => el("td", { "data-column": name }, cell(entry, name)))
      : el("td.text.name", { colspan: STATISTICS.length }, `not known: ${entry.unknown}`);
    const label = el("td.text.entry", null, entry.side, entry.key !== "output" && el("span.muted", null, ` ${entry.key}`));
    return el("tr", { "data-entry": `${entry.side} ${entry.key}` }, label, cells);
  }
  const head = el("thead", null, el("tr", null, el("th"), STATISTIC_NAMES.map((name) => el("th", null, name))));
  return el("div.statistics", null, el("table", null, head, el("tbody", null, rowOf(node, side).entries.map(row))));
}

// Why there is nothing to show of a call, or null if there is something.
function absence(node, side) {
  const [call, pass, letter] = [node.of[side], passOf(side), SIDE_LETTERS[side]];
  if (!call) return `${letter} has no such call.`;
  if (!pass) return `${letter} has no backward ${selection.pass} on this page.`;
  if (call.kind === "outside" || rowOf(node, side)?.entries.length) return null;
  const others = [...PAGE.sides[side].passes.values()].filter((other) => other.rows.get(call.id)?.entries.length);
  if (others.length) {
    const links = others.map((other) => [" ", link(`backward ${other.number}`, () => select({ pass: other.number, op: null }))]);
    return [`No gradient reached this call in backward ${pass.number}. One did in`, links, "."];
  }
  return call.kind === "no_grad" ? "No gradient reached this call: it ran under torch.no_grad()." : "No gradient reached this call.";
}

function drawArrival(holder, side, call) {
  const extent = arrivalOf(passOf(side), call);
  if (!extent.moves.length) return;
  const body = el("div");
  const draw = () => box.open && !body.hasChildNodes() && new Flow(body, side, extent);
  const summary = el("summary", null, "How the gradient at its output got its size, ", numberSpan(rowOf(call.node, side).norm));
  const box = el("details.arrival", { open: selection.view === "arrival" ? "" : null, ontoggle: draw }, summary, body);
  holder.append(box);
  draw();
}

// Findings about this call that no op of its flow is marked with.
function unmarkedFindings(side, call) {
  const isHere = (finding) => finding.side === side && callOf(finding) === call && finding.evidence.op == null;
  return findingsAtCalls().filter(isHere).map((finding) =>
    el(`div.mark.${finding.severity}`, { "data-marks": PAGE.findings.indexOf(finding) },
      badge(finding), " ", el("b", null, finding.kind), `: ${finding.cause}`, sourceLine(finding.site)));
}

function drawSide(holder, node, side) {
  const [call, pass] = [node.of[side], passOf(side)];
  const why = absence(node, side);
  fill(
    holder,
    sideHeading(side),
    call && unmarkedFindings(side, call),
    pass?.error && el("p.bad", null, "This backward raised, so it did not get to every op."),
    why && el("p.absent", null, why),
    call?.kind === "passthrough" && remark("It returns its own input, so the gradient shown is that tensor's, from all its later uses."));
  if (!call || !pass) return;
  if (!why && call.kind !== "outside") {
    drawArrival(holder, side, call);
    holder.append(statisticsTable(node, side));
  }
  const extent = extentOf(pass, call);
  if (!pass.hasAllMoves) {
    holder.append(remark("This pass has too many ops to explain on the page. Only those near a finding are here."));
  } else if (call.kind === "outside" && !extent.moves.length) {
    holder.append(el("p.absent", null, "No op here changed the gradient."));
  }
  if (extent.moves.length || (!why && pass.hasAllMoves)) new Flow(holder.appendChild(el("div.through")), side, extent);
}

function detailHeading(node) {
  if (node.kind === "outside") return `The way back ${typesOf(node)[0]}`;
  if (node.kind === "tap") return `From the loss to the tap ${node.address}`;
  return [`Back through ${title(node.address)} `, el("span.muted", null, [...new Set(typesOf(node))].join(" / "))];
}

function drawDetail() {
  const node = chosenNode();
  const holders = PAGE.sides.map((_, side) => el("div", { "data-side": side }));
  const legend = "The gradient runs downwards. Numbers are norms; a wider line is a larger gradient, and a dashed one is zero or not finite.";
  const where = PASS_NUMBERS.length > 1 && el("span.muted", null, ` in backward ${selection.pass}`);
  fill(detail, el("h2", null, detailHeading(node), where), el("div.sides", null, holders), el("p.legend", null, legend));
  holders.forEach((holder, side) => drawSide(holder, node, side));
}

function evidenceInDetail() {
  const holder = detail.querySelector(`[data-side="${selection.side}"]`);
  const places = [".node.chosen", `[data-marks="${selection.finding}"]`, ".arrival[open] > summary", ".absent", ".statistics", ".node"];
  return places.map((place) => holder.querySelector(place)).find(Boolean);
}
