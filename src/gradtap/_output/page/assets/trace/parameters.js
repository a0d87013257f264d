"use strict";
// The gradients of the parameters, as the chosen pass left them.

const parameterTable = new SortableTable("parameter-table", "Parameters");
const parameterNote = el("p.legend");
let parameterQuery = "";

const parameterSection = el("section", { id: "parameters" },
  el("h2", null, "Parameters"),
  el("div.controls", null, searchBox("search-parameters", "Search parameters", (query) => {
    parameterQuery = query;
    drawParameters();
  })),
  parameterTable.node,
  parameterNote);

function parameterRows() {
  const rows = new Map();
  PAGE.sides.forEach((_, side) => {
    for (const parameter of passOf(side)?.parameters ?? []) {
      if (!rows.has(parameter.name)) rows.set(parameter.name, { name: parameter.name, of: [] });
      rows.get(parameter.name).of[side] = parameter;
    }
  });
  return [...rows.values()].map((row, place) => ({ ...row, place }));
}

function drawParameters() {
  const all = parameterRows();
  const rows = search(all, parameterQuery, (row) => [row.name]);
  const read = (valueOf) => (row, side) => row.of[side] && valueOf(row.of[side]);
  const total = d3.max(PAGE.sides, (_, side) => passOf(side)?.parameterCount);
  parameterSection.hidden = !all.length;
  parameterTable.show({
    rows,
    columns: [
      { name: "parameter", isText: true, value: (row) => row.place, cell: (row) => dotted(row.name) },
      ...sideColumns("from this pass", read((parameter) => parameter.share)),
      ...sideColumns("in .grad", read((parameter) => parameter.norm)),
      ...sideColumns("largest entry", read((parameter) => parameter.absmax)),
      ...sideColumns("zeros", read((parameter) => parameter.zeros / parameter.numel), percent),
      ...sideColumns("NaN/inf", read((parameter) => parameter.nonfinite), whole),
    ],
    chosen: rows.find((row) => row.name === selection.parameter),
    pick: (row, options) => select({ view: "parameters", parameter: row.name }, options),
  });
  fill(
    parameterNote,
    "Norms of the parameters that this backward reached. .grad also holds what earlier passes left in it. Click a heading to sort.",
    total > all.length && ` Thinned: ${whole(all.length)} of ${whole(total)} are here.`);
}
