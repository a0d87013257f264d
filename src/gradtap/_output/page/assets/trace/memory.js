"use strict";
// What the chosen pass's graph held for the backward: an icicle of the chosen module, and a table of its lines.

const memoryViews = PAGE.sides.map((_, side) => ({
  head: el("div"),
  icicle: el("div.icicle"),
  table: new SortableTable(`line-table-${side}`, "Saved memory by line"),
  remarks: el("div"),
}));
const memorySection = el("section", { id: "memory" },
  el("h2", null, "Saved memory"),
  el("p.legend", null,
    "What the forward kept for the backward, parameters aside. Under each module stand those inside it (blue) and its own lines (orange). Click to zoom in.",
    HAS_TWO_SIDES && " A and B have one scale."),
  el("div.sides", null, memoryViews.map(({ head, icicle, table, remarks }, side) => el("div", { "data-side": side }, head, icicle, table.node, remarks))));

function readMemory({ texts, sites }, memory) {
  const modules = memory.modules.map(([name, type, parent]) => ({ name: texts[name] || "all", type: texts[type], parent, children: [], tensors: [], bytes: 0 }));
  const byKey = new Map();
  for (const module of modules) {
    module.parent = modules[module.parent];
    module.parent?.children.push(module);
    module.key = module.parent ? module.name : null;
    while (byKey.has(module.key)) module.key += "'"; // it was called from two others
    byKey.set(module.key, module);
  }
  for (const [place, site, op, kind, storages, held] of memory.tensors) {
    modules[place].tensors.push({ site: sites[site], op: texts[op], kind: texts[kind], storages, bytes: held });
    modules[place].bytes += held;
  }
  for (const module of modules.toReversed()) if (module.parent) module.parent.bytes += module.bytes;
  return { top: modules[0], byKey, remarks: memory.remarks };
}

for (const side of PAGE.sides) {
  side.memory = new Map(side.memory.map(([pass, memory]) => [pass, memory && readMemory(side, memory)]));
}

function memoryOf(side, pass = selection.pass) {
  return PAGE.sides[side].memory.get(pass ?? null);
}

// The largest first, each with its kinds of tensor.
function linesOf(tensors) {
  const totals = (group) => ({ ...group[0], storages: d3.sum(group, (each) => each.storages), bytes: d3.sum(group, (each) => each.bytes) });
  const largestFirst = (items) => d3.sort(items, (item) => -item.bytes);
  return largestFirst(d3.groups(tensors, (each) => each.site).map(([site, group]) => ({
    site,
    bytes: totals(group).bytes,
    kinds: largestFirst(d3.rollup(group, totals, (each) => `${each.op} ${each.kind}`).values()),
  })));
}

function tensorsText({ kinds: [{ op, kind, storages }, ...others] }) {
  const more = d3.sum(others, (other) => other.storages);
  return `${op}: ${storages > 1 ? `${whole(storages)} × ` : ""}${kind}${more ? `, and ${whole(more)} more` : ""}`;
}

function lineCell(line) {
  return [sourceLine(line.site) ?? "(no line)", el("div.muted", null, tensorsText(line))];
}

function pickModule(module) {
  hideTip();
  select({ view: "memory", module: module.key });
  memorySection.querySelector(".cell")?.focus({ preventScroll: true });
}

function trailTo(module) {
  const outers = [];
  for (let outer = module.parent; outer; outer = outer.parent) outers.unshift(outer);
  return el("p.trail", null, outers.map((outer) => [link(outer.name, () => pickModule(outer)), " › "]), module.name);
}

function whyNoMemory(side) {
  const memory = memoryOf(side);
  if (!memory) return passOf(side) ? "This file has no record of memory." : "It has no such backward on this page.";
  if (!memory.top.bytes) return "Nothing was counted as saved.";
  return !memory.byKey.has(selection.module) && [`Nothing was saved in ${selection.module}. `, link("Show all", () => pickModule(memory.top))];
}

function drawMemoryOf(side, fullBytes) {
  const { head, icicle, table, remarks } = memoryViews[side];
  const [memory, why] = [memoryOf(side), whyNoMemory(side)];
  icicle.hidden = table.node.hidden = Boolean(why);
  fill(remarks, memory?.remarks.map((text) => remark(text)));
  if (why) return fill(head, sideHeading(side), remark(why));
  const [module, total] = [memory.byKey.get(selection.module), memory.top.bytes];
  fill(head, sideHeading(side), module.parent && trailTo(module));
  drawIcicle(icicle, module, { fullBytes, total, pick: pickModule });
  table.show({
    rows: linesOf(descendants(module).flatMap((each) => each.tensors)),
    columns: [
      { name: "saved", value: (line) => line.bytes, cell: (line) => bytes(line.bytes) },
      { name: "share", value: (line) => line.bytes, cell: (line) => percent(line.bytes / total) },
      { name: "line, and its largest tensors", isText: true, value: (line) => line.site?.label, cell: lineCell },
    ],
  });
}

function drawMemory() {
  memorySection.hidden = PAGE.sides.every((_, side) => !memoryOf(side));
  const fullBytes = d3.max(PAGE.sides, (_, side) => memoryOf(side)?.byKey.get(selection.module)?.bytes);
  PAGE.sides.forEach((_, side) => drawMemoryOf(side, fullBytes));
}
