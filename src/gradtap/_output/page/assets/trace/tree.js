"use strict";
// The tree of calls: it folds, can be searched, and works by keyboard.

const FIRST_ROWS = 45; // up to which it starts unfolded
const TREE_ROWS = 400; // that are drawn at a time

function typesOf(node) {
  return node.of.filter(Boolean).map((call) => call.type);
}

class Tree {
  // A column is {name, side, cell(node)}. `pick` takes a node and the options of `select`.
  constructor(columns, pick) {
    Object.assign(this, { columns, pick, open: new Set(), query: "", limit: TREE_ROWS, chosen: null });
    this.unfoldFirstLevels();
    const heads = columns.map((column) => el(`th.${column.style ?? "number"}`, null, columnName(column)));
    this.head = el("thead", null, el("tr", null, el("th.text", null, "call"), heads));
    this.body = el("tbody", { onkeydown: (event) => this.onKey(event) });
    this.status = el("span.muted", { "aria-live": "polite" });
    this.box = el("div.scroll", null, el("table", { id: "tree", role: "treegrid", "aria-label": "Calls" }, this.head, this.body));
    const field = searchBox("search", "Search: 7 attention, **.mlp, ReLU", (query) => this.find(query));
    this.node = el("div", null, el("div.controls", null, field, this.status), this.box);
  }

  unfoldFirstLevels() {
    let level = TOP.children;
    let rows = level.length;
    while (level.length) {
      const next = level.flatMap((node) => node.children);
      rows += next.length;
      if (rows > FIRST_ROWS && this.open.size) break;
      for (const node of level) this.open.add(node);
      level = next;
    }
  }

  find(query) {
    this.query = query.trim();
    this.draw();
    this.box.scrollTop = 0;
    if (!this.query) this.show(this.chosen);
  }

  // In the tree's order.
  nodesUnder(isOpen) {
    const found = [];
    const pending = TOP.children.toReversed();
    while (pending.length) {
      const node = pending.pop();
      found.push(node);
      if (isOpen(node)) for (const child of node.children.toReversed()) pending.push(child);
    }
    return found;
  }

  visibleNodes() {
    if (!this.query) return this.nodesUnder((node) => this.open.has(node));
    return search(this.nodesUnder(() => true), this.query, (node) => [title(node.address), ...typesOf(node)]);
  }

  // In the tree, a long name doesn't repeat its parent's. Among results, none is cut at its end.
  namesOf(nodes) {
    if (this.query) return withoutSharedStart(nodes.map((node) => title(node.address)));
    return nodes.map(({ address, parent }) => (address.length > 12 ? relative(title(address), parent.address?.split("#")[0]) : title(address)));
  }

  draw() {
    this.nodes = this.visibleNodes();
    const showMore = () => {
      this.limit += 5 * TREE_ROWS;
      this.draw();
    };
    const { shown, before, after } = rowWindow(this.nodes, this.chosen, this.limit, showMore);
    const names = this.namesOf(shown);
    this.rows = new Map(shown.map((node, at) => [node, this.row(node, names[at])]));
    this.status.textContent = this.query ? `${whole(this.nodes.length)} found` : "";
    fill(this.body, before, [...this.rows.values()], after);
    const tabStop = this.rows.get(this.chosen) ?? this.rows.get(shown[0]);
    if (tabStop) tabStop.tabIndex = 0;
  }

  row(node, name) {
    const canFold = node.children.length > 0 && !this.query;
    const isOpen = this.open.has(node);
    const onFold = (event) => {
      event.stopPropagation();
      this.fold(node, !isOpen);
    };
    const handle = canFold ? el("span.fold", { onclick: onFold }, isOpen ? "▾" : "▸") : !this.query && el("span.fold");
    const indent = this.query ? 0 : Math.min(node.depth, 10) * 8;
    const attributes = {
      tabindex: -1, "data-call": node.key, "aria-level": node.depth + 1, "aria-selected": node === this.chosen,
      "aria-expanded": canFold ? isOpen : null, onclick: () => this.choose(node),
    };
    const cells = this.columns.map((column) => el(`td.${column.style ?? "number"}`, null, column.cell(node)));
    const label = el("td.text.name", { style: `padding-left:${indent + 4}px`, title: title(node.address) }, el("div.call", null, handle, el("span", null, dotted(name))));
    return Object.assign(el("tr.choosable", attributes, label, cells), { item: node });
  }

  focus(node) {
    this.rows.get(node)?.focus({ preventScroll: true });
  }

  fold(node, open) {
    if (open) this.open.add(node);
    else this.open.delete(node);
    this.draw();
    this.focus(node);
  }

  choose(node, options) {
    this.pick(node, options);
    this.focus(node);
  }

  show(node) {
    this.chosen = node;
    for (let outer = node.parent; outer; outer = outer.parent) this.open.add(outer);
    this.draw();
    const row = this.rows.get(node);
    if (row) scrollWithin(this.box, row.offsetTop, row.offsetHeight, this.head.offsetHeight);
  }

  onKey(event) {
    const node = event.target.item;
    if (!node || event.altKey) return;
    const at = this.nodes.indexOf(node);
    const isOpen = this.open.has(node) && node.children.length > 0;
    const go = (next) => next && next !== TOP && this.choose(next, { isSmallStep: true });
    const action = {
      ArrowDown: () => go(this.nodes[at + 1]),
      ArrowUp: () => go(this.nodes[at - 1]),
      Home: () => go(this.nodes[0]),
      End: () => go(this.nodes.at(-1)),
      ArrowRight: () => (isOpen ? go(node.children[0]) : this.fold(node, true)),
      ArrowLeft: () => (isOpen ? this.fold(node, false) : go(node.parent)),
      Enter: () => go(node),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
