"use strict";
// A table that sorts by any column, and whose rows are chosen by pointer or by arrow keys.

const TABLE_ROWS = 200; // that are drawn at a time

// Missing values come last either way. NaN and inf count as the largest.
function compareValues(a, b, direction) {
  if (a == null || b == null) return (a == null) - (b == null);
  const height = (x) => (Number.isNaN(x) ? Infinity : x);
  return direction * d3.ascending(height(a), height(b));
}

// One column for each side. `valueOf` takes a row and a side.
function sideColumns(name, valueOf, format) {
  return PAGE.sides.map((_, side) => ({
    name,
    side: HAS_TWO_SIDES ? side : null,
    value: (row) => valueOf(row, side),
    cell(row) {
      const values = PAGE.sides.map((_, each) => valueOf(row, each));
      return numberSpan(values[side], format ? format(values[side]) : toldApart(values)[side]);
    },
  }));
}

function columnName({ name, side }) {
  return side == null ? [name] : [`${name} `, el(`span.side${side}`, null, SIDE_LETTERS[side])];
}

// The rows around `chosen` that are drawn, and a row that asks for more of them.
function rowWindow(rows, chosen, limit, showMore) {
  const start = Math.max(0, rows.indexOf(chosen) + 20 - limit);
  const shown = rows.slice(start, start + limit);
  const more = (hidden) => hidden > 0 && el("tr.more", null, el("td.text", { colspan: 99 }, link(`Show more: ${count(hidden, "row")} hidden`, showMore)));
  return { shown, before: more(start), after: more(rows.length - start - shown.length) };
}

class SortableTable {
  // Until a column is clicked the rows keep their order, unless `sortedBy` gives one to start with.
  constructor(id, label, { sortedBy = null, direction = -1 } = {}) {
    Object.assign(this, { id, sortedBy, direction, limit: TABLE_ROWS });
    this.table = el("table", { id, "aria-label": label, onkeydown: (event) => this.onKey(event) });
    this.node = el("div.scroll", null, this.table);
  }

  // A column is {name, side, value(row), cell(row), isText}. `pick` takes a row and the options of `select`.
  show({ columns, rows, chosen = null, pick = null }) {
    Object.assign(this, { columns, rows, chosen, pick });
    this.draw();
    this.revealChosen();
  }

  get chosenRow() {
    return this.table.querySelector('[aria-selected="true"]');
  }

  revealChosen() {
    const row = this.chosenRow;
    if (row) scrollWithin(this.node, row.offsetTop, row.offsetHeight, this.table.tHead.offsetHeight);
  }

  draw({ fromTop = false } = {}) {
    const column = this.columns[this.sortedBy];
    this.sorted = [...this.rows];
    if (column) this.sorted.sort((a, b) => compareValues(column.value(a), column.value(b), this.direction));
    const showMore = () => {
      this.limit += 5 * TABLE_ROWS;
      this.draw({ fromTop });
    };
    const { shown, before, after } = rowWindow(this.sorted, fromTop ? null : this.chosen, this.limit, showMore);
    const tabStop = shown.includes(this.chosen) ? this.chosen : shown[0];
    fill(
      this.table,
      el("thead", null, el("tr", null, this.columns.map((each, at) => this.heading(each, at)))),
      el("tbody", null, before, shown.map((row) => this.row(row, row === tabStop)), after));
  }

  heading(column, at) {
    const isSorted = at === this.sortedBy;
    const order = this.direction < 0 ? "descending" : "ascending";
    const arrow = isSorted && (this.direction < 0 ? " ▼" : " ▲");
    const button = el("button.sort", { id: `${this.id}-sort-${at}`, title: "Sort", onclick: () => this.sortBy(at) }, columnName(column), arrow);
    return el(column.isText ? "th.text" : "th", { "aria-sort": isSorted ? order : null }, button);
  }

  // Largest first, then smallest first, then as they were given.
  sortBy(at) {
    if (at !== this.sortedBy) Object.assign(this, { sortedBy: at, direction: -1 });
    else if (this.direction < 0) this.direction = 1;
    else this.sortedBy = null;
    this.draw({ fromTop: true });
    this.node.scrollTop = 0;
    document.getElementById(`${this.id}-sort-${at}`).focus({ preventScroll: true });
  }

  row(row, isTabStop) {
    const cells = this.columns.map(({ value, cell, isText }) => {
      const content = cell ? cell(row) : value(row);
      return el(isText ? "td.text.name" : "td", null, cell || isText ? content : numberSpan(content));
    });
    if (!this.pick) return el("tr", null, cells);
    const attributes = { tabindex: isTabStop ? 0 : -1, "aria-selected": row === this.chosen, onclick: () => this.choose(row) };
    return Object.assign(el("tr.choosable", attributes, cells), { item: row });
  }

  choose(row, options) {
    this.pick(row, options);
    this.chosenRow?.focus({ preventScroll: true });
  }

  onKey(event) {
    const at = this.sorted.indexOf(event.target.item);
    const next = this.sorted[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: this.sorted.length - 1, Enter: at }[event.key]];
    if (at < 0 || !next) return;
    event.preventDefault();
    this.choose(next, { isSmallStep: true });
  }
}
