"use strict";
// Folds the heat map's rows by block. A block is a numbered part of a name, such as "encoder.layer.7".

const MOST_OPEN_ROWS = 34; // up to which blocks start unfolded
const FEWEST_IN_BLOCK = 3;

// Outermost first.
function numberedPrefixes(name) {
  const parts = name.split(".");
  return parts.flatMap((part, at) => (/\d$/.test(part) ? [parts.slice(0, at + 1).join(".")] : []));
}

class Blocks {
  constructor(layers) {
    this.layers = layers;
    const members = d3.group(layers.flatMap((layer) => numberedPrefixes(layer.name).map((name) => ({ name, layer }))), ({ name }) => name);
    this.byName = new Map();
    for (const [name, found] of members) {
      const outer = numberedPrefixes(name).slice(0, -1).map((prefix) => this.byName.get(prefix)).findLast(Boolean);
      if (found.length >= FEWEST_IN_BLOCK && found.length < (outer?.layers ?? layers).length) {
        this.byName.set(name, { name, layers: found.map(({ layer }) => layer), depth: outer ? outer.depth + 1 : 0, isOpen: false });
      }
    }
    this.hasHeaders = layers.length > MOST_OPEN_ROWS && this.byName.size > 0;
    this.openWhatFits();
  }

  openWhatFits() {
    for (let depth = 0; depth < 8; depth++) {
      const level = [...this.byName.values()].filter((block) => block.depth === depth);
      for (const block of level) block.isOpen = true;
      if (this.rows().length > MOST_OPEN_ROWS) {
        for (const block of level) block.isOpen = false;
        return;
      }
    }
  }

  around(layer) {
    return this.hasHeaders ? numberedPrefixes(layer.name).map((name) => this.byName.get(name)).filter(Boolean) : [];
  }

  setAll(isOpen) {
    for (const block of this.byName.values()) block.isOpen = isOpen;
  }

  // It says whether that changed anything.
  reveal(layer) {
    const closed = this.around(layer).filter((block) => !block.isOpen);
    for (const block of closed) block.isOpen = true;
    return closed.length > 0;
  }

  // Each is {layer, outer}, or {block, outer} for a block's header. `outer` is the block that it is in.
  rows() {
    const rows = [];
    const headed = new Set();
    for (const layer of this.layers) {
      let outer = null;
      for (const block of this.around(layer)) {
        if (outer && !outer.isOpen) break;
        if (!headed.has(block)) rows.push({ block, outer });
        headed.add(block);
        outer = block;
      }
      if (!outer || outer.isOpen) rows.push({ layer, outer });
    }
    return rows;
  }
}
