"use strict";
// Puts the views of one run, or of two, together.

// The layer that a name means among those of one kind: itself, one inside it, or the nearest around it.
function layerNamed(layers, name, entry) {
  const own = layers.filter((layer) => title(layer.name) === name);
  const around = layers.filter((layer) => name?.startsWith(`${layer.name}.`));
  return own.find((layer) => layer.key === entry)
    ?? own[0]
    ?? layers.find((layer) => layer.name.startsWith(`${name}.`))
    ?? d3.greatest(around, (layer) => layer.name.length)
    ?? layers.find((layer) => layer.of.some((series) => series?.learns))
    ?? layers[0];
}

// The last sampled step that all sides came to, or else the last step.
function latestStep(optimizer) {
  const tracks = tracksOf(optimizer).filter(Boolean);
  return d3.min(tracks, (track) => track.columns.at(-1)?.[0] ?? track.steps[1]);
}

function completeSelection(wanted) {
  const optimizer = OPTIMIZERS.includes(wanted.optimizer) ? wanted.optimizer : OPTIMIZERS.find((each) => each !== NO_OPTIMIZER) ?? NO_OPTIMIZER;
  const [first, last] = stepRange(optimizer);
  const within = (step) => Math.max(first, Math.min(last, step));
  const kinds = kindsOf(optimizer);
  const kind = kinds.includes(wanted.kind) ? wanted.kind : kinds[0] ?? "grad_output";
  const layer = layerNamed(layersOf(kind, optimizer), wanted.call, wanted.entry);
  const isZoomed = wanted.from != null && wanted.to != null && within(wanted.from) < within(wanted.to);
  return {
    view: wanted.view ?? "overview",
    side: PAGE.sides[wanted.side] ? wanted.side : 0,
    optimizer,
    rank: ranksOf(optimizer).includes(wanted.rank) ? wanted.rank : null,
    call: layer && title(layer.name),
    entry: layer?.key,
    step: within(wanted.step ?? latestStep(optimizer)),
    kind,
    measure: Object.hasOwn(MEASURES, wanted.measure) ? wanted.measure : "norm",
    quantity: Object.hasOwn(RANK_QUANTITIES, wanted.quantity) ? wanted.quantity : "loss",
    part: termNames(optimizer).includes(wanted.part) ? wanted.part : termNames(optimizer)[0],
    from: isZoomed ? within(wanted.from) : null,
    to: isZoomed ? within(wanted.to) : null,
    finding: PAGE.findings[wanted.finding]?.evidence ? wanted.finding : null,
  };
}

function selectionOfFinding(finding) {
  return { ...finding.evidence, side: finding.side, optimizer: optimizersOf(finding)[0] };
}

function openingSelection() {
  const { first, firstKind, step, optimizer } = PAGE.difference ?? {};
  if (step != null) return { call: first || null, kind: firstKind, step, optimizer: optimizer ?? NO_OPTIMIZER };
  const problems = PLACED_FINDINGS.filter((finding) => finding.severity !== "note");
  if (!problems.length) return {};
  const { quantity, rank } = problems.find((finding) => finding.kind === "rank")?.evidence ?? problems[0].evidence;
  return { ...selectionOfFinding(problems[0]), quantity, rank };
}

function evidenceElements() {
  if (selection.view === "ranks" && !rankSection.hidden) return { section: rankSection, evidence: rankCharts[selection.side] };
  if (selection.view === "split" && !splitSection.hidden) return { section: splitSection };
  if (selection.view === "heat") return { section: heatSection };
  if (selection.view === "depth" && !layersSection.hidden) return { section: layersSection, evidence: depthChart };
  if (selection.view === "table" && !layersSection.hidden) {
    if (layerQuery) {
      layerQuery = document.getElementById("search").value = "";
      drawLayerTable();
    }
    layerTable.revealChosen();
    return { section: layersSection, evidence: layerTable.chosenRow };
  }
  // A run that has no gradients, or no loss, shows the other.
  const charts = selection.quantity === "loss" ? [overviewCharts.loss, overviewCharts.norm] : [overviewCharts.norm, overviewCharts.loss];
  return { section: overviewSection, evidence: charts.find((chart) => chart.querySelector("svg")) ?? charts[0] };
}

if (OPTIMIZERS.length) {
  const TIME = ["optimizer", "from", "to", "finding"];
  const LAYER = ["kind", "call", "entry"];
  fill(VIEW, contents, toolbar, overviewSection, splitSection, heatSection, layerSection, layersSection, rankSection);
  addView(["optimizer", "from", "to", "step"], drawToolbar);
  addView([...TIME, "step"], drawOverview);
  addView([...TIME, "step", "part"], drawSplit);
  addView(["optimizer", "kind", "measure"], drawHeatControls);
  addView([...TIME, "kind", "measure"], () => heatMap.draw());
  addView([...LAYER, "finding"], () => heatMap.follow({ unfolds: selection.view !== "overview" || selection.finding != null }));
  addView(["step"], () => heatMap.drawCursor());
  addView([...TIME, ...LAYER, "measure", "step"], drawLayerCurve);
  addView([...TIME, ...LAYER], drawLayerHistograms);
  addView(["optimizer", ...LAYER, "step"], drawLayerTable);
  addView(["optimizer", "call", "step"], drawDepth);
  addView([...TIME, ...LAYER, "step", "rank", "quantity"], drawRanks);
  addView(["optimizer"], () => drawContents([
    ["Loss and norm", overviewSection],
    [splitTitle(), splitSection],
    ["Every layer over time", heatSection],
    ["One layer", layerSection],
    ["One step", layersSection],
    ["Ranks", rankSection],
  ]));
  startNavigation({ complete: completeSelection, opening: openingSelection, ofFinding: selectionOfFinding, evidence: evidenceElements });
}
