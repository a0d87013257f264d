"use strict";
// The heat map of layers by step. Two runs stand side by side, on one colour scale.

const ODD_COLOURS = { NaN: "#d55e00", inf: "#ff9ee0", 0: "#8d949e" }; // none is near viridis
const RAMP = d3.quantize(d3.interpolateViridis, 256).map((colour) => d3.rgb(colour));
const HEAT_AXIS_HEIGHT = 42;
const HEAT_GAP = 16; // between the sides

// A few wild values must not flatten the rest, so the ends of the scale take whatever lies beyond them.
function colourScale(values, isShare) {
  if (isShare) return { colourOf: (share) => RAMP[Math.round(255 * share)], ends: ["0%", "100%"] };
  const sorted = Float32Array.from(values.filter(isPositive)).sort();
  const median = sorted[sorted.length >> 1] ?? 1;
  const high = Math.min(sorted.at(-1) ?? 1, median * 1e8);
  const low = Math.min(Math.max(sorted[0] ?? 1, median / 1e10), high / 10);
  const place = d3.scaleLog([low, high], [0, 255]).clamp(true);
  return {
    colourOf: (x) => (isPositive(x) ? RAMP[Math.round(place(x))] : d3.rgb(ODD_COLOURS[number(x)])),
    ends: [(sorted[0] < low ? "≤ " : "") + number(low), (sorted.at(-1) > high ? "≥ " : "") + number(high)],
  };
}

// From where to where each sampled step is drawn: up to the next, or to the end of the run.
function columnEdges(spans, track) {
  return spans.map(([first], at) => [first - 0.5, (spans[at + 1]?.[0] ?? track.steps[1] + 1) - 0.5]);
}

// A block's header shows the peak of its layers. MISSING is below every value, and NaN wins.
function valuesOfRow({ layer, block }, track, side) {
  const peaks = new Float32Array(track.columns.length).fill(MISSING);
  for (const series of (block?.layers ?? [layer]).map((each) => each.of[side]).filter(Boolean)) {
    cellsOf(track.cells[selection.measure], track.columns, series).forEach((cell, at) => {
      peaks[at] = Math.max(peaks[at], cell);
    });
  }
  return peaks;
}

// One pixel for each row. Where columns share a pixel, it shows their peak.
function heatPicture(table, edges, x, width, colourOf) {
  const canvas = el("canvas", { width, height: table.length });
  const pen = canvas.getContext("2d");
  const image = pen.createImageData(width, table.length);
  const spans = edges.map(([start, end]) => [Math.floor(x(start)), Math.max(Math.floor(x(start)) + 1, Math.floor(x(end)))]);
  table.forEach((values, row) => {
    const pixels = new Float32Array(width).fill(MISSING);
    spans.forEach(([left, right], column) => {
      for (let at = Math.max(0, left); at < Math.min(width, right); at++) pixels[at] = Math.max(pixels[at], values[column]);
    });
    let colour;
    pixels.forEach((value, at) => {
      if (value === MISSING) return;
      if (!Object.is(value, pixels[at - 1])) colour = colourOf(value);
      image.data.set([colour.r, colour.g, colour.b, 255], 4 * (row * width + at));
    });
  });
  pen.putImageData(image, 0, 0);
  return canvas;
}

class HeatMap {
  constructor() {
    this.box = el("div.scroll", { id: "heat", tabindex: 0, "aria-label": "Layers by step. Use the arrow keys.", onkeydown: (event) => this.onKey(event) });
    this.readout = el("span.readout", { id: "readout", "aria-live": "polite" });
    this.foldButtons = el("span.group");
    this.legend = el("div.legend", { id: "heat-legend" });
    this.node = el("div", null, el("div.head", null, this.foldButtons, this.readout), this.box, this.legend);
    this.allBlocks = new Map(); // by list of layers, so that what was unfolded stays so
    this.header = null; // the block on whose header the keyboard's cursor is
  }

  get blocks() {
    const layers = layersOf();
    if (!this.allBlocks.has(layers)) this.allBlocks.set(layers, new Blocks(layers));
    return this.allBlocks.get(layers);
  }

  draw() {
    this.tracks = tracksOf();
    this.rows = this.blocks.rows();
    if (!this.rows.length) return fill(this.box, remark("No step has been sampled."));
    this.rowHeight = Math.max(15, Math.min(24, Math.floor(400 / this.rows.length)));
    const [first, last] = zoomRange();
    const domain = [first - 0.5, last + 0.5];
    const labels = this.labels();
    const room = this.box.clientWidth - labels.width - HEAT_GAP * this.tracks.length;
    const width = Math.max(40, Math.floor(room / this.tracks.length));
    this.x = d3.scaleLinear(domain, [0, width]);
    this.tables = this.tracks.map((track, side) => track?.columns.length && this.rows.map((row) => valuesOfRow(row, track, side)));
    const scale = colourScale(this.valuesInZoom(domain), selection.measure === "zeros");
    this.maps = this.tracks.map((_, side) => this.map(side, width, scale));
    const columns = `grid-template-columns:${labels.width}px repeat(${this.tracks.length},${width}px);column-gap:${HEAT_GAP / 2}px`;
    const axes = this.tracks.map((_, side) => this.axis(side, domain, width));
    const scrolled = this.box.scrollTop;
    fill(this.box, el("div.heat", { style: columns }, el("div.axis.muted", null, "step"), axes, labels.node, this.maps));
    this.box.scrollTop = scrolled;
    this.drawLegend(scale);
    this.drawCursor();
  }

  valuesInZoom([start, end]) {
    return this.tracks.flatMap((track, side) => {
      const isWithin = track && columnEdges(track.columns, track).map(([left, right]) => right > start && left < end);
      const series = layersOf().map((layer) => layer.of[side]).filter(Boolean);
      return series.flatMap((each) => [...cellsOf(track.cells[selection.measure], track.columns, each)].filter((_, at) => isWithin[at]));
    });
  }

  labels() {
    const mostLetters = Math.floor(Math.min(300, this.box.clientWidth / 3) / LETTER_WIDTH);
    const parts = this.rows.map(({ layer, block, outer }) => {
      const indent = outer ? 2 * (outer.depth + 1) : 0;
      const sign = block ? (block.isOpen ? "▾ " : "▸ ") : "";
      return { indent, text: sign + shortened(relative(block?.name ?? layer.label, outer?.name), mostLetters - indent - sign.length) };
    });
    const nodes = this.rows.map((row, at) => el(row.block ? "div.block" : "div", {
      style: `height:${this.rowHeight}px;line-height:${this.rowHeight}px;padding-left:${4 + parts[at].indent * LETTER_WIDTH}px`,
      title: row.block?.name ?? row.layer.label,
      onclick: () => this.pick(row),
    }, parts[at].text));
    const width = Math.ceil(8 + LETTER_WIDTH * Math.max(5, d3.max(parts, ({ indent, text }) => indent + text.length)));
    return { node: el("div.labels", null, nodes), width };
  }

  axis(side, domain, width) {
    const flags = timeFlags(side);
    const chart = Plot.plot({
      width, height: HEAT_AXIS_HEIGHT, margin: 0, marginTop: HEAT_AXIS_HEIGHT - 1,
      x: { domain, axis: "top", label: null, ...stepTicks(domain, width) },
      marks: [flagLabels(flags, domain, width, { dy: -37 })],
    });
    return el("div.axis.chart", null, sideHeading(side), chart);
  }

  map(side, width, { colourOf }) {
    const track = this.tracks[side];
    const surface = el("div.map", { "data-side": side, style: `height:${this.rows.length * this.rowHeight}px` });
    if (!this.tables[side]) return el("div", null, remark("No step of this optimizer was sampled."));
    const edges = columnEdges(track.columns, track);
    surface.append(heatPicture(this.tables[side], edges, this.x, width, colourOf));
    for (const flag of flagsWithin(timeFlags(side), this.x.domain())) {
      surface.append(el("div.flag", { "aria-label": flag.text, style: `left:${this.x(flag.x)}px;border-color:${FLAG_COLOURS[flag.level]}` }));
    }
    surface.append(el("div.row-cursor"), el("div.cell-cursor"));
    const rowAt = (top) => Math.floor(top / this.rowHeight);
    const stepAt = (left) => track.columns[Math.max(0, edges.findLastIndex(([start]) => start <= this.x.invert(left)))][0];
    const isRecorded = (left) => this.x.invert(left) >= edges[0][0] && this.x.invert(left) <= edges.at(-1)[1];
    followPointer(surface, {
      describe: (left, top) => this.rows[rowAt(top)] && isRecorded(left) && this.describe(rowAt(top), stepAt(left)),
      pick: (left, top) => this.rows[rowAt(top)] && this.pick(this.rows[rowAt(top)], { side, step: stepAt(left) }),
      zoom: (from, to) => zoomTo(Math.round(this.x.invert(from)), Math.round(this.x.invert(to))),
    });
    return surface;
  }

  drawLegend({ ends }) {
    const isShare = selection.measure === "zeros";
    const ramp = el("span.swatch.ramp", { style: `background:linear-gradient(90deg,${d3.quantize(d3.interpolateViridis, 8)})` });
    const odd = isShare ? [] : Object.keys(ODD_COLOURS);
    const foldAll = (isOpen) => () => {
      this.blocks.setAll(isOpen);
      this.draw();
    };
    fill(this.foldButtons, this.blocks.hasHeaders && [link("Unfold all", foldAll(true), { id: "unfold" }), link("Fold all", foldAll(false), { id: "fold" })]);
    fill(
      this.legend,
      el("span", null, `${MEASURES[selection.measure].name}${isShare ? "" : " (log scale)"}: ${ends[0]} `, ramp, ends[1], HAS_TWO_SIDES && ", for A and B"),
      odd.map((name) => el("span", null, swatch(ODD_COLOURS[name]), name)),
      el("span", null, "blank: not recorded"),
      this.blocks.hasHeaders && el("span", null, "▸ a block, as the peak of its layers; click to unfold"));
  }

  // A cell's name and its value on each side.
  describe(at, step) {
    const { layer, block } = this.rows[at];
    const columns = this.tracks.map((track) => columnAt(track, step));
    const values = columns.map((column, side) => (column == null ? MISSING : this.tables[side][at][column])).map((x) => (x === MISSING ? null : x));
    const { format } = MEASURES[selection.measure];
    const texts = format ? values.map(format) : toldApart(values);
    const times = columns.map((column, side) => column != null && stepsText(this.tracks[side].columns[column]));
    const time = times.find(Boolean) ?? `step ${whole(step)}`;
    const readings = values.map((value, side) => el("span.reading", null,
      HAS_TWO_SIDES && `${SIDE_LETTERS[side]} `,
      el("b", null, value == null ? "not recorded" : numberSpan(value, texts[side])),
      times[side] && times[side] !== time && ` (${times[side]})`));
    return [`${block ? `${block.name}, peak of ${block.layers.length} rows` : layer.label}, ${time}: `, readings];
  }

  // The chosen layer's row, or the header of the folded block that it is in.
  get cursor() {
    const layer = chosenLayer();
    const onHeader = this.rows.findIndex((row) => row.block && row.block === this.header);
    if (onHeader >= 0) return onHeader;
    return this.rows.findLastIndex((row) => row.layer === layer || row.block?.layers.includes(layer));
  }

  drawCursor() {
    const at = this.cursor;
    if (at < 0) return;
    this.maps.forEach((map, side) => {
      if (!this.tables[side]) return;
      const track = this.tracks[side];
      const row = `top:${at * this.rowHeight}px;height:${this.rowHeight}px`;
      const [left, right] = (columnEdges(track.columns, track)[columnAt(track, selection.step)] ?? [-1e6, -1e6]).map(this.x);
      map.querySelector(".row-cursor").style = row;
      map.querySelector(".cell-cursor").style = `${row};left:${left}px;width:${Math.max(5, right - left)}px`;
    });
    fill(this.readout, this.describe(at, selection.step));
    const axisHeight = this.box.querySelector(".axis").offsetHeight;
    scrollWithin(this.box, axisHeight + at * this.rowHeight, this.rowHeight, axisHeight);
  }

  // The selection has moved to another layer.
  follow({ unfolds }) {
    this.header = null;
    const layer = chosenLayer();
    if (layer && unfolds && this.blocks.reveal(layer)) this.draw();
    else this.drawCursor();
  }

  pick({ layer, block }, changes = {}, options = {}) {
    if (layer) {
      this.header = null;
      pickLayer(layer, options, { view: "heat", ...changes });
      return this.drawCursor();
    }
    block.isOpen = !block.isOpen;
    this.header = block;
    this.draw();
    if (changes.step != null) select(changes);
  }

  moveTo(row) {
    if (row?.layer) return this.pick(row, {}, { isSmallStep: true });
    this.header = row?.block ?? this.header;
    this.drawCursor();
  }

  onKey(event) {
    if (!this.rows.length || event.altKey) return;
    const moveInTime = (direction) => select({ step: neighbouringSample(direction) ?? selection.step }, { isSmallStep: true });
    const action = {
      ArrowUp: () => this.moveTo(this.rows[this.cursor - 1]),
      ArrowDown: () => this.moveTo(this.rows[this.cursor + 1]),
      ArrowLeft: () => moveInTime(-1),
      ArrowRight: () => moveInTime(1),
      Enter: () => this.pick(this.rows[this.cursor]),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}

const heatMap = new HeatMap();
const heatControls = el("div.controls");
const heatSection = el("section", { id: "over-time" }, el("h2", null, "Every layer over time"), heatControls, heatMap.node);

function drawHeatControls() {
  const kinds = kindsOf().map((kind) => [kind, KINDS[kind]]);
  const measures = Object.entries(MEASURES).map(([measure, { name }]) => [measure, name]);
  const isMerged = tracksOf().some((track) => track?.ranks.length);
  fill(
    heatControls,
    kinds.length > 0 && [
      chooser("Show", "choose-kind", kinds, selection.kind, (kind) => select({ kind })),
      chooser("Statistic", "choose-measure", measures, selection.measure, (measure) => select({ measure })),
      el("span.muted", null, "The input is at the top. Click a cell, or use the arrow keys.", isMerged && " All ranks are merged."),
    ]);
}
