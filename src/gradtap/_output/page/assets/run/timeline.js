"use strict";
// The axis of steps that all charts share, and the bar that chooses the optimizer, the step and the zoom.

const toolbar = el("div.controls", { id: "toolbar" });

function optimizersOf(finding) {
  return finding.evidence.optimizers.map((optimizer) => optimizer ?? NO_OPTIMIZER);
}

function findingsOf(optimizer) {
  return PLACED_FINDINGS.filter((finding) => finding.step != null && optimizersOf(finding).includes(optimizer));
}

// The first and last step. A finding may be of a step that never ended.
function stepRange(optimizer) {
  const steps = tracksOf(optimizer).flatMap((track) => track?.steps ?? []);
  return d3.extent([...steps, ...findingsOf(optimizer).map((finding) => finding.step)]);
}

function zoomRange() {
  return selection.from == null ? stepRange(selection.optimizer) : [selection.from, selection.to];
}

// Of one side, or of both.
function timeFlags(side = null) {
  const flags = [];
  const { step, optimizer } = PAGE.difference ?? {};
  if (step != null && (optimizer ?? NO_OPTIMIZER) === selection.optimizer) flags.push({ x: step, text: "they part here", level: "parting" });
  for (const finding of findingsOf(selection.optimizer)) {
    const isShown = finding === shownFinding();
    flags.push({ x: finding.step, text: ofSide(finding.side, finding.kind), level: finding.severity, side: finding.side, isShown });
  }
  PAGE.sides.forEach(({ restarts }, at) => {
    flags.push(...restarts.map((x) => ({ x, text: ofSide(at, "restart"), level: "restart", side: at })));
  });
  return flags.filter((flag) => side == null || flag.side == null || flag.side === side);
}

function zoomTo(from, to) {
  if (from < to) select({ from, to });
}

// The options that `curveChart` takes for a chart over time.
function timeAxis(side = null) {
  const [first, last] = zoomRange();
  const margin = Math.max(0.5, (last - first) / 150);
  return {
    domain: selection.from == null ? [first - margin, last + margin] : [first - 0.5, last + 0.5],
    flags: timeFlags(side),
    chosen: selection.step,
    nameOf: (x) => `step ${whole(x)}`,
    pick: (step, options) => select({ step }, options),
    zoom: zoomTo,
  };
}

function sampledSteps() {
  return d3.sort(new Set(tracksOf().flatMap((track) => track?.columns.map(([first]) => first) ?? [])));
}

// The sampled step before the chosen one, or after it.
function neighbouringSample(direction) {
  const steps = sampledSteps();
  return direction < 0 ? steps.findLast((step) => step < selection.step) : steps.find((step) => step > selection.step);
}

function stepField(id, label, value, change) {
  const [min, max] = stepRange(selection.optimizer);
  const onchange = ({ target }) => Number.isInteger(target.valueAsNumber) && change(target.valueAsNumber);
  return el("input.step", { id, type: "number", min, max, value, "aria-label": label, onchange });
}

function stepButton(id, sign, label, direction) {
  const step = neighbouringSample(direction);
  const onclick = () => step != null && select({ step }, { isSmallStep: true });
  return el("button", { id, title: label, "aria-label": label, "aria-disabled": step == null, onclick }, sign);
}

function optimizerLabel(optimizer) {
  const problems = findingsOf(optimizer).filter((finding) => finding.severity !== "note").length;
  const parameter = layersOf("param_grad", optimizer)[0]?.name;
  const name = optimizer === NO_OPTIMIZER ? "none" : String(optimizer);
  return name + (parameter ? `: ${shortened(parameter, 24)}, …` : "") + (problems ? ` (${count(problems, "finding")})` : "");
}

function drawToolbar() {
  const [from, to] = zoomRange();
  const options = OPTIMIZERS.map((optimizer) => [optimizer, optimizerLabel(optimizer)]);
  fill(
    toolbar,
    options.length > 1 && chooser("Optimizer", "choose-optimizer", options, selection.optimizer, (optimizer) => select({ optimizer })),
    el("span.group", null,
      "Step",
      stepButton("earlier", "◂", "The sampled step before", -1),
      stepField("step", "Step", selection.step, (step) => select({ step })),
      stepButton("later", "▸", "The next sampled step", 1)),
    el("span.group", null,
      "Zoom",
      stepField("from", "Zoom from step", from, (first) => zoomTo(first, to)),
      "to",
      stepField("to", "Zoom to step", to, (last) => zoomTo(from, last)),
      selection.from == null
        ? el("span.muted", null, "or drag on a chart")
        : el("button", { id: "reset-zoom", onclick: () => select({ from: null, to: null }) }, "Show all steps")));
}
