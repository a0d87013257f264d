"use strict";
// Axes that fit their data, on which zero, NaN and inf have lanes of their own, so that none is a gap.

const FLAG_COLOURS = {
  error: "var(--error)", warning: "var(--warning)", note: "var(--muted)", restart: "var(--muted)", parting: "var(--rewrite)",
};
const LETTER_WIDTH = 7.2; // in pixels, on the wide side
const SAME_PLACE = 12; // pixels
const WIDE_RATIO = 20; // of the largest value to the smallest, from which on the scale is logarithmic

function power(exponent) {
  return Math.abs(exponent) < 3 ? String(10 ** exponent) : `1e${exponent}`;
}

function logarithmicTicks(low, high, most) {
  const powers = d3.ticks(low, high, most).filter(Number.isInteger);
  if (high - low > 2.5) return powers.map((exponent) => [exponent, power(exponent)]);
  const values = d3.range(Math.floor(low), high + 1).flatMap((exponent) => [10 ** exponent, 3 * 10 ** exponent]);
  return values.map((y) => [Math.log10(y), withDigits(y, 1)]).filter(([place]) => place >= low && place <= high);
}

function linearTicks(low, high, most) {
  const values = d3.ticks(low, high, most);
  return d3.zip(values, values.map((y) => withDigits(y, 8)));
}

function verticalAxis(values, { isLinear = false, including = [], height }) {
  const finite = [...values.filter(Number.isFinite), ...including];
  const [least, most] = d3.extent(finite.filter((y) => y > 0));
  const isLogarithmic = !isLinear && !finite.some((y) => y < 0) && most > WIDE_RATIO * least;
  const isSpecial = (y) => !Number.isFinite(y) || (isLogarithmic && y === 0);
  let [low = 0, high = 1] = isLogarithmic ? [least, most].map(Math.log10) : d3.extent(finite);
  const size = Math.max(Math.abs(low), Math.abs(high));
  if (!isLogarithmic && high - low <= 1e-5 * size) { // it is constant, but for rounding
    [low, high] = size ? [low - size / 10, high + size / 10] : [0, 1];
  }
  const tickCount = Math.max(2, Math.floor(height / 36));
  const labels = new Map(finite.length ? (isLogarithmic ? logarithmicTicks : linearTicks)(low, high, tickCount) : []);
  const laneNames = new Set(values.filter(isSpecial).map(number));
  const laneHeight = ((high - low) * 18) / Math.max(18, height - 18 * laneNames.size);
  const lanes = new Map();
  for (const name of ["0", "-inf"]) if (laneNames.has(name)) lanes.set(name, (low -= laneHeight));
  for (const name of ["inf", "NaN"]) if (laneNames.has(name)) lanes.set(name, (high += laneHeight));
  for (const [name, place] of lanes) labels.set(place, name);
  function place(y) {
    if (isSpecial(y)) return lanes.get(number(y));
    return isLogarithmic ? Math.log10(y) : y;
  }
  return { domain: [low - laneHeight / 3, high + laneHeight / 3], labels, place, isSpecial, isLogarithmic };
}

// What an axis must include for charts that stand side by side to have one scale.
function sharedRange(values) {
  return d3.extent(values.filter(isPositive)).filter(isPositive);
}

function stepTicks(domain, width) {
  return { ticks: d3.ticks(...domain, Math.max(2, width / 100)).filter(Number.isInteger), tickFormat: whole };
}

// Every so many places get their name, cut to the room between them.
function nameTicks([start, end], width, nameOf) {
  const [first, last] = [Math.ceil(start), Math.floor(end)];
  const spacing = width / (end - start);
  const names = withoutSharedStart(d3.range(first, last + 1).map((x) => nameOf(x)));
  const longest = d3.max(names, (name) => name.length);
  const stride = Math.ceil((Math.min(longest, 20) + 2) * LETTER_WIDTH / spacing);
  const room = Math.floor(Math.min(width, stride * spacing) / LETTER_WIDTH) - 2;
  const ticks = d3.range(first + Math.floor((stride - 1) / 2), last + 1 - Math.floor(stride / 2), stride);
  return { ticks, tickFormat: (x) => shortened(names[x - first], room) };
}

// Flags that stand in one place share a label, or else the second would pass for the first.
function sharedLabels(flags, leftOf) {
  const groups = [];
  for (const flag of flags) {
    const group = groups.find(([first]) => Math.abs(leftOf(first) - leftOf(flag)) < SAME_PLACE);
    if (group) group.push(flag);
    else groups.push([flag]);
  }
  return groups.map((group) => ({ ...group[0], text: firstFew([...new Set(group.map((flag) => flag.text))], 2) }));
}

// A flag is {x, text, level}, or with `end` a stretch. Labels that would collide are left out; the lines stay.
function placedLabels(flags, [start, end], width) {
  const leftOf = (flag) => (((flag.x + (flag.end ?? flag.x)) / 2 - start) / (end - start)) * width;
  const placed = [];
  for (const flag of sharedLabels(flags.filter((each) => each.level !== "note" || each.isShown), leftOf)) {
    const half = (flag.text.length * LETTER_WIDTH) / 2 + 4;
    const middle = Math.max(half, Math.min(width - half, leftOf(flag)));
    if (placed.every((other) => Math.abs(other.middle - middle) > other.half + half)) {
      placed.push({ ...flag, half, middle, x: start + (middle / width) * (end - start) });
    }
  }
  return placed;
}

function flagsWithin(flags, [start, end]) {
  const within = flags.filter((flag) => (flag.end ?? flag.x) >= start && flag.x <= end);
  return d3.sort(within, (flag) => !flag.isShown);
}

function flagLabels(flags, domain, width, options) {
  const labels = placedLabels(flagsWithin(flags, domain), domain, width);
  const fill = (flag) => FLAG_COLOURS[flag.level];
  return Plot.text(labels, { x: "x", text: "text", fill, frameAnchor: "top", dy: -14, fontWeight: 700, className: "flag-label", ...options });
}

function flagMarks(flags, domain, width) {
  const within = flagsWithin(flags, domain);
  const colour = (flag) => FLAG_COLOURS[flag.level];
  const stretches = within.filter((flag) => flag.end != null);
  const lines = within.filter((flag) => flag.end == null);
  return [
    Plot.rect(stretches, { x1: "x", x2: "end", fill: colour, fillOpacity: 0.14, clip: true, className: "flag", ariaLabel: "text" }),
    Plot.ruleX(lines, { x: "x", stroke: colour, strokeDasharray: "4 3", strokeWidth: 1.5, className: "flag", ariaLabel: "text" }),
    flagLabels(flags, domain, width),
  ];
}
