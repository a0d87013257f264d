"use strict";
// The lines beside a flow: which step sends its gradient to which, and how large that is.

// Each edge is {from, to, norm}, between two steps. `foldOf` gives the step that stands for a move in an inner call.
function edgesOf(pass, extent, steps, foldOf) {
  const inside = new Set(extent.moves);
  const by = (field, keyOf) => new Map(steps.filter((step) => step[field]).map((step) => [keyOf(step[field]), step]));
  const [ops, forks, ends] = [by("move", (move) => move), by("fork", (fork) => fork.value), by("end", (entry) => entry.value)];
  const stepOf = (move) => foldOf(move) ?? ops.get(move);

  // The steps that a value's gradient comes to next, through any ops that are left out.
  function targets(start, from) {
    const found = [];
    const pending = new Set([start]);
    for (const value of pending) {
      const producer = pass.producers.get(value);
      if (forks.has(value) && forks.get(value) !== from) found.push(forks.get(value));
      else if (!inside.has(producer)) found.push(ends.get(value));
      else if (stepOf(producer)) found.push(stepOf(producer));
      else for (const flow of producer.sent) pending.add(flow.value);
    }
    return found.filter((step) => step && step !== from);
  }

  const edges = [];
  const send = (from, value, norm) => edges.push(...targets(value, from).map((to) => ({ from, to, norm })));
  for (const step of steps) {
    if (step.start) send(step, step.start.value, step.start.stats?.norm);
    if (step.fork) send(step, step.fork.value, ends.get(step.fork.value)?.end.stats?.norm ?? step.fork.total);
  }
  for (const move of extent.moves.filter(stepOf)) {
    for (const flow of move.sent) send(stepOf(move), flow.value, flow.norm);
  }
  // What a reentrant checkpoint recomputes has its own values, which no edge of the outer graph leads to.
  const [first] = steps;
  if (first?.start && !edges.some((edge) => edge.from === first)) {
    const fed = new Set(edges.map((edge) => edge.to));
    const unfed = steps.filter((step) => step.move && !fed.has(step));
    edges.push(...unfed.map((to) => ({ from: first, to, norm: to.move.received })));
  }
  return edges;
}

// An edge that passes other steps takes the nearest free lane to the left of them. It gives the number of lanes.
function assignLanes(edges, steps) {
  const lanes = [];
  const straightFrom = new Set();
  for (const edge of d3.sort(edges, (each) => each.bottom - each.top)) {
    const { top, bottom } = edge;
    if (steps.slice(top + 1, bottom).every((step) => step.rewrite) && !straightFrom.has(top)) {
      straightFrom.add(top);
      edge.lane = 0;
      continue;
    }
    let free = lanes.findIndex((spans) => spans.every((span) => span.bottom <= top || span.top >= bottom));
    if (free < 0) free = lanes.push([]) - 1;
    lanes[free].push(edge);
    edge.lane = free + 1;
  }
  return lanes.length;
}

function symbolOf(step) {
  if (step.fork) return { shape: d3.symbolDiamond, colour: "var(--b)" };
  if (step.rewrite) return { shape: d3.symbolStar, colour: "var(--rewrite)" };
  if (step.move) return { shape: d3.symbolCircle, colour: step.move.spoiled ? "var(--error)" : "var(--ink)" };
  return { shape: d3.symbolSquare, colour: "var(--ink)" };
}

// `rows` are the elements of the `steps` that are drawn, which must be in the page already.
function drawEdges(holder, steps, rows, allEdges) {
  const places = new Map(steps.map((step, at) => [step, at]));
  const edges = allEdges.filter(({ from, to }) => places.has(from) && places.has(to)).map(({ from, to, norm }) => {
    const [top, bottom] = d3.extent([places.get(from), places.get(to)]);
    return { top, bottom, norm };
  });
  const lanes = assignLanes(edges, steps);
  const gap = Math.min(13, 90 / (lanes || 1));
  const x = 12 + gap * lanes;
  holder.style.paddingLeft = `${x + 14}px`;
  const y = rows.map((row) => row.offsetTop + 16);
  const [least = 1, most = 1] = d3.extent(edges.map((edge) => edge.norm).filter(isPositive));
  const thickness = d3.scaleLog([Math.min(least, most / 30), most], [1, 8]);

  function outline({ top, bottom, lane }) {
    const [a, b, out] = [y[top], y[bottom], x - gap * lane];
    return lane ? `M${x},${a}Q${out},${a} ${out},${a + 14}V${b - 14}Q${out},${b} ${x},${b}` : `M${x},${a}V${b}`;
  }
  function widthOf({ norm }) {
    if (isPositive(norm)) return thickness(norm);
    return isSpoiled(norm) ? 4 : 1;
  }
  const svg = d3.create("svg").attr("width", x + 12).attr("height", holder.offsetHeight).attr("aria-hidden", true);
  svg.selectAll("path").data(edges).join("path")
    .attr("d", outline).attr("fill", "none").attr("opacity", 0.6).attr("stroke-width", widthOf)
    .attr("stroke", ({ norm }) => (isSpoiled(norm) ? "var(--error)" : "var(--a)"))
    .attr("stroke-dasharray", ({ norm }) => (isPositive(norm) ? null : "3 3"));
  svg.append("g").selectAll("path").data(steps.map(symbolOf)).join("path")
    .attr("transform", (_, at) => `translate(${x},${y[at]})`).attr("d", d3.symbol(({ shape }) => shape, 110))
    .attr("stroke", "var(--paper)").attr("fill", ({ colour }) => colour);
  holder.append(svg.node());
}
