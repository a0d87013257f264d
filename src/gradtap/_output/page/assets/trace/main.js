"use strict";
// Puts the views of one trace, or of two, together.

const passBar = el("div", { id: "passes" });
const depthSection = el("section", null, el("div.head", null, el("h2", null, "Gradient size along the model"), zoomButton));
const callSection = el(HAS_TWO_SIDES ? "section.stacked" : "section.beside", { id: "calls" }, callList, detail);

function drawPassBar() {
  const labelOf = (number) => {
    const places = PAGE.sides.map((side, at) => side.passes.has(number) && ofSide(at, side.passes.get(number).site?.label ?? "", " "));
    return `${number}: ${places.filter(Boolean).join(", ")}`;
  };
  const options = PASS_NUMBERS.map((number) => [number, labelOf(number)]);
  const choose = (pass) => select({ pass, op: null, from: null, to: null });
  const lines = PAGE.sides.map((_, side) => {
    const pass = passOf(side);
    if (!pass) return remark(`${SIDE_LETTERS[side]} has no backward ${selection.pass} on this page.`);
    return [
      sourceLine(pass.site, ofSide(side, "Backward at ")),
      pass.scale !== 1 && remark(ofSide(side, `The loss was scaled by ${number(pass.scale)}; these are true units.`)),
      pass.error && el("p.bad", null, ofSide(side, `It raised ${pass.error}`)),
    ];
  });
  fill(passBar, el("div.controls", null, options.length > 1 && chooser("Backward pass", "pass", options, selection.pass, choose), el("div", null, lines)));
}

// Of those that were split, if any was.
function fullestPass() {
  const split = PASS_NUMBERS.filter((number) => PAGE.sides.some((_, side) => splitOf(side, number)));
  return d3.greatest(split.length ? split : PASS_NUMBERS, (number) => d3.sum(PAGE.sides, (side) => side.passes.get(number)?.rows.size));
}

// Where a newcomer should look first, if nothing is wrong: a block with a few ops of its own.
function typicalCall(number) {
  const side = PAGE.sides.find((each) => each.passes.has(number));
  const reached = side.calls.filter((call) => side.passes.get(number).rows.has(call.id));
  const totals = d3.rollup(reached, (calls) => calls.length, (call) => call.type);
  const block = reached.find((call) => call.children.length > 1 && totals.get(call.type) > 1 && call.type !== "Sequential");
  return (block ?? reached[0] ?? side.calls[OUTSIDE]).node;
}

function completeSelection(wanted) {
  const pass = PASS_NUMBERS.includes(wanted.pass) ? wanted.pass : fullestPass();
  const isHolder = PAGE.sides.some((_, side) => memoryOf(side, pass)?.byKey.has(wanted.module));
  const isZoomed = wanted.from != null && wanted.from >= 0 && wanted.to > wanted.from;
  return {
    view: wanted.view ?? "call",
    side: PAGE.sides[wanted.side] ? wanted.side : 0,
    pass,
    call: NODES.has(wanted.call) || pass == null ? wanted.call : typicalCall(pass).key,
    op: wanted.op,
    parameter: wanted.parameter || null,
    part: partNames(pass).includes(wanted.part) ? wanted.part : partNames(pass)[0],
    layer: wanted.layer,
    module: isHolder ? wanted.module : null,
    from: isZoomed ? wanted.from : null,
    to: isZoomed ? wanted.to : null,
    finding: PAGE.findings[wanted.finding]?.evidence ? wanted.finding : null,
  };
}

function selectionOfFinding(finding) {
  const isAtCall = finding.evidence.view === "call" || finding.evidence.call !== OUTSIDE;
  return { ...finding.evidence, side: finding.side, call: isAtCall ? callOf(finding).node.key : null };
}

function openingSelection() {
  const parting = partingNode();
  if (parting) return { call: parting.key, pass: PAGE.difference.pass };
  const problem = PLACED_FINDINGS.find((finding) => finding.severity !== "note");
  return problem ? selectionOfFinding(problem) : {};
}

function evidenceElements() {
  if (selection.view === "memory" || !PASS_NUMBERS.length) return { section: memorySection };
  if (selection.view === "split" && !splitSection.hidden) return { section: splitSection };
  if (selection.view === "parameters" && !parameterSection.hidden) {
    parameterTable.revealChosen();
    return { section: parameterSection, evidence: parameterTable.chosenRow ?? parameterTable.node };
  }
  return { section: detail, evidence: evidenceInDetail() };
}

if (PASS_NUMBERS.length) {
  const hasCalls = PAGE.sides.some((side) => side.calls.length);
  const advice = 'No module call was recorded. Name a tensor with gradtap.tap(x, "name") to see the way from the loss to it.';
  depthSection.append(hasCalls ? depthChart : el("p.remark", null, advice));
  fill(VIEW, contents, passBar, splitSection, depthSection, callSection, parameterSection);
  addView(["pass"], drawPassBar);
  addView(["pass", "part", "layer"], drawSplit);
  addView(["pass", "call", "from", "to", "finding"], drawDepth);
  addView(["pass", "call"], drawCalls);
  addView(["side", "pass", "call", "op", "view", "finding"], drawDetail);
  addView(["pass", "parameter"], drawParameters);
}
VIEW.append(memorySection);
addView(["pass", "module"], drawMemory);
addView(["pass"], () => drawContents([
  [splitTitle(), splitSection],
  ["Along the model", depthSection],
  ["Calls", callSection],
  ["Parameters", parameterSection],
  ["Saved memory", memorySection],
]));
startNavigation({ complete: completeSelection, opening: openingSelection, ofFinding: selectionOfFinding, evidence: evidenceElements });
