"use strict";
// An icicle of saved memory. A cell is as wide as its bytes; under a module stand those inside it, then its own lines.

const ICICLE_ROW = 24; // pixels
const MOST_ICICLE_ROWS = 12;
const LEAST_CELL = 1.5; // pixels

// Each is {module} or {module, line}, with its row, and its start and size in bytes.
function icicleCells(top, leastBytes) {
  const cells = [{ module: top, row: 0, start: 0, bytes: top.bytes }];
  for (const { module, line, row, start } of cells) {
    if (line || row + 1 === MOST_ICICLE_ROWS) continue;
    const inner = module.children.map((child) => ({ module: child, bytes: child.bytes }));
    const own = linesOf(module.tensors).map((each) => ({ module, line: each, bytes: each.bytes }));
    let next = start;
    for (const cell of [...inner, ...own]) {
      if (cell.bytes >= leastBytes) cells.push({ ...cell, row: row + 1, start: next });
      next += cell.bytes;
    }
  }
  return cells;
}

function cellName({ module, line, row }) {
  if (line) return `${line.kinds[0].op} ${line.site?.label ?? ""}`;
  const outer = row > 0 ? module.parent.name : "";
  return outer && module.name.startsWith(`${outer}.`) ? module.name.slice(outer.length + 1) : module.name;
}

// The name and the size where both fit. A clipped size would read as another number.
function cellLabel(cell, width) {
  const [name, size] = [cellName(cell), bytes(cell.bytes)];
  const room = (width - 8) / LETTER_WIDTH;
  if (room < Math.min(3, name.length)) return null;
  if (!cell.line && name.length > room + 1) return shortened(name, Math.floor(room) + 1);
  return [name, name.length + size.length <= room && el("span.muted", null, ` ${size}`)];
}

function cellTip({ module, line, bytes: held }, total) {
  const amount = el("div", null, el("b", null, bytes(held)), `, ${percent(held / total)} of all`);
  if (!line) return [el("div", null, module.name, el("span.muted", null, ` ${module.type}`)), amount];
  return [sourceLine(line.site), amount, el("div.muted", null, `in ${module.name}: ${tensorsText(line)}`)];
}

// `fullBytes` would fill the width, and `total` is what shares are of. `pick` takes a module.
function drawIcicle(holder, top, { fullBytes, total, pick }) {
  const scale = holder.clientWidth / fullBytes;
  const cells = icicleCells(top, LEAST_CELL / scale);
  const nodes = cells.map((cell) => {
    const attributes = {
      style: `left:${cell.start * scale}px;width:${cell.bytes * scale}px;top:${cell.row * ICICLE_ROW}px;height:${ICICLE_ROW}px`,
      "data-module": cell.line ? null : cell.module.key,
      "aria-label": `${cell.line ? cellName(cell) : cell.module.name}, ${bytes(cell.bytes)}`,
      tabindex: cell.row === 1 && !cell.line ? 0 : -1,
      onpointermove: (event) => showTip(event.clientX, event.clientY, cellTip(cell, total)),
      onpointerleave: hideTip,
      onclick: () => pick(cell.module),
    };
    return el(cell.line ? "button.cell.of-line" : "button.cell", attributes, cellLabel(cell, cell.bytes * scale));
  });
  holder.style.height = `${(1 + d3.max(cells, (cell) => cell.row)) * ICICLE_ROW}px`;
  fill(holder, nodes);
}
