"use strict";
// A flow: the steps of an explanation, with the gradient running downwards. Its words are those of `explain`.

const MOST_OPS = 14; // above this, each inner call is one step
const FLOW_STEPS = 150; // that are drawn at a time
const STEPS_BEFORE_CHOSEN = 40;

function openCall(side, call, op = null) {
  select({ view: "call", side, call: call.node.key, op });
  revealEvidence();
}

class Flow {
  // `holder` must be in the page already.
  constructor(holder, side, extent) {
    Object.assign(this, { holder, side, extent, pass: passOf(side), isUnfolded: false, limit: FLOW_STEPS });
    this.findings = findingsAtCalls().filter((finding) => finding.side === side);
    this.ops = new Set(extent.moves.map((move) => move.op));
    this.draw();
  }

  findingsAt(move) {
    return this.findings.filter((finding) => finding.evidence.op === move.op);
  }

  isChosen({ move, rewrite }) {
    if (selection.side !== this.side || !this.extent.isInside) return false;
    if (move) return move.op === selection.op;
    const finding = shownFinding();
    return selection.op == null && rewrite?.site != null && rewrite.site.label === finding?.site?.label;
  }

  draw() {
    const { pass, extent } = this;
    const path = pathOf(pass, extent, (move) => this.isChosen({ move }) || this.findingsAt(move).length > 0);
    const opCount = path.filter((step) => step.move).length;
    let [middle, foldOf] = [path, () => undefined];
    if (opCount > MOST_OPS && extent.isInside && !this.isUnfolded) {
      ({ steps: middle, foldOf } = foldInnerCalls(pass, extent, path, (move) => this.isChosen({ move })));
    }
    const steps = [...extent.starts.map((start) => ({ start })), ...middle, ...extent.ends.map((end) => ({ end }))];
    const chosen = steps.findIndex((step) => this.isChosen(step));
    const first = chosen < this.limit - 20 ? 0 : Math.max(0, chosen - STEPS_BEFORE_CHOSEN - (this.limit - FLOW_STEPS) / 2);
    const drawn = steps.slice(first, first + this.limit);
    const rows = drawn.map((step, at) => this.row(step, drawn.slice(0, at).findLast((earlier) => earlier.move || earlier.inner)));
    const diagram = el("div.flow", null, rows);
    const reshapes = extent.moves.filter((move) => move.role === "reshape" && !foldOf(move)).length;
    const unfold = middle.some((step) => step.inner) && link(`Show all ${whole(opCount)} ops`, () => this.change({ isUnfolded: true }));
    fill(
      this.holder,
      this.more(first, "earlier"),
      diagram,
      this.more(steps.length - first - drawn.length, "later"),
      extent.isInside && el("p.legend", null, unfold, reshapes > 0 && `Left out: ${count(reshapes, "reshape")}, which only rearrange the gradient.`));
    drawEdges(diagram, drawn, rows, edgesOf(pass, extent, steps, foldOf));
  }

  change(settings) {
    Object.assign(this, settings);
    this.draw();
  }

  more(hidden, which) {
    const showMore = () => this.change({ limit: this.limit + 4 * FLOW_STEPS });
    return hidden > 0 && el("p", null, link(`Show more: ${count(hidden, `${which} step`)} hidden`, showMore));
  }

  row(step, previous) {
    let node;
    if (step.move) node = this.opRow(step.move, previous?.move?.site);
    else if (step.fork) node = this.forkRow(step.fork);
    else if (step.rewrite) node = this.rewriteRow(step.rewrite);
    else if (step.inner) node = this.innerRow(step.inner);
    else node = this.entryRow(step.start ?? step.end);
    node.classList.toggle("chosen", this.isChosen(step));
    return node;
  }

  head(label, size) {
    return el("div.head", null, el("span.label", null, label), el("span.size", null, size));
  }

  ownerOf({ owner }) {
    return relative(owner, this.extent.outer);
  }

  marks(findings, textOf) {
    return findings.map((finding) => el(`div.mark.${finding.severity}`, null, badge(finding), " ", textOf(finding)));
  }

  entryRow({ side, key, stats }) {
    return el("div.node.end", null, this.head([el("b", null, side), key !== "output" && ` ${key}`], numberSpan(stats?.norm)));
  }

  innerRow(inner) {
    const row = this.pass.rows.get(inner.id);
    const name = link(relative(title(inner.address), this.extent.call.address), () => openCall(this.side, inner), { title: "Open this call" });
    const within = new Set(descendants(inner));
    const findings = this.findings.filter((finding) => finding.severity !== "note" && within.has(callOf(finding)));
    return el("div.node.inner", null,
      this.head([name, el("span.muted", null, ` ${inner.type}`)], [numberSpan(row?.norm), row?.gain != null && `, gain ${number(row.gain)}`]),
      this.marks(findings, (finding) => link(finding.headline, () => showFinding(PAGE.findings.indexOf(finding)))));
  }

  rewriteRow({ hook, site, which, text }) {
    const label = [el("b", null, "hook"), ` ${hook}${site ? ` (${site.label})` : ""} replaced ${which}`];
    return el("div.node.rewrite", null, this.head(label), el("div.muted", null, text), sourceLine(site));
  }

  forkRow(fork) {
    const { ends, outer, isInside } = this.extent;
    const inputs = ends.filter((entry) => entry.side === "grad_input");
    const name = fork.namedAs.map((value) => inputs.find((entry) => entry.value === value)?.key).find(Boolean) ?? fork.name;
    const shares = fork.shares.map((share) => {
      const place = [share.site?.label, isInside && !this.ops.has(share.op) && "outside this call"].filter(Boolean).join(", ");
      const consumer = share.owner ? `${share.name} in ${this.ownerOf(share)}` : share.name;
      return el("li", null, numberSpan(share.norm), ` from ${consumer}`, place && el("span.muted", null, ` (${place})`));
    });
    const rest = fork.uses - shares.length;
    return el("div.node.fork", null,
      this.head([el("b", null, "fork"), ` at ${name}, used ${fork.uses} times`], fork.total != null && ["sum ", numberSpan(fork.total)]),
      el("ul", null, shares, rest > 0 && el("li", null, `and ${whole(rest)} more`)),
      el("div.muted", null, outer ? fork.reason.replaceAll(` in ${outer}.`, " in .") : fork.reason));
  }

  opRow(move, lastSite) {
    const onward = move.sent.filter((flow) => !flow.parameter).map((flow) => flow.norm);
    const sizes = firstFew([...new Set(onward.map(number))], 3);
    const shares = move.sent.filter((flow) => flow.parameter).map((flow) => `${flow.parameter.split(".").pop()} gets ${number(flow.norm)}`);
    let owner = move.owner && dotted(this.ownerOf(move));
    if (owner && move.call !== this.extent.call) owner = link(owner, () => openCall(this.side, move.call, move.op), { title: "Open this call" });
    const received = move.received == null ? "none" : numberSpan(move.received);
    const findings = this.findingsAt(move);
    return el("div.node.op", { "data-op": move.op },
      this.head([el("b", null, move.name), owner && [" in ", owner]], [received, sizes && [" → ", el(onward.some(isSpoiled) ? "span.bad" : "span", null, sizes)]]),
      el("div.muted", null, move.reason, shares.length > 0 && `; ${firstFew(shares, 4)}`),
      move.spoiled > 0 && el("div.bad", null, `NaN or inf enters the gradient here, in ${whole(move.spoiled)} entries`),
      this.marks(findings, (finding) => [el("b", null, finding.kind), `: ${finding.cause}`]),
      (move.site !== lastSite || findings.length > 0 || this.isChosen({ move })) && sourceLine(move.site));
  }
}
