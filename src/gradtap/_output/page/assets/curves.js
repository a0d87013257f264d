"use strict";
// A chart of curves over steps or over layers.

const CHART_MARGINS = { marginLeft: 60, marginRight: 14, marginTop: 20, marginBottom: 24 };
const MOST_DOTS = 160;
const MOST_IN_READOUT = 4; // curves

// `pointsOf` takes a side, and gives its points.
function sideCurves(pointsOf) {
  return PAGE.sides.map((_, side) => ({ name: SIDE_LETTERS[side], colour: SIDE_COLOURS[side], isDashed: side > 0, points: pointsOf(side) }));
}

function nearest(sorted, x) {
  return sorted[d3.bisectCenter(sorted, x)];
}

// What each curve has at x. A point with an `end` stands for all places up to that.
function valuesAt(curves, x) {
  const found = curves.map((curve) => ({ curve, point: curve.points.find((point) => point.x <= x && x <= (point.end ?? point.x)) }));
  const known = found.filter(({ point }) => point);
  const texts = toldApart(known.map(({ point }) => point.y));
  return known.map(({ curve, point }, at) => el("span.reading", null,
    curve.name && [swatch(curve.colour), curve.name, /\d$/.test(curve.name) ? ": " : " "], el("b", null, numberSpan(point.y, texts[at]))));
}

function smallestMark(curves, axis, nameOf) {
  const points = curves.filter((curve) => !curve.isReference)
    .flatMap((curve) => curve.points.filter((point) => Number.isFinite(point.y)).map((point) => ({ ...point, curve })));
  const smallest = d3.least(d3.sort(points, (point) => -point.x), (point) => point.y); // of equals, the first that the gradient meets
  if (points.length < 2 || points.every((point) => point.y === smallest.y)) return {};
  const ring = Plot.dot([smallest], { x: "x", y: (point) => axis.place(point.y), r: 7, stroke: "var(--ink)", strokeWidth: 1.5, className: "smallest" });
  const where = [HAS_TWO_SIDES && `in ${smallest.curve.name}`, `at ${nameOf(smallest.x)}`].filter(Boolean).join(" ");
  const largest = d3.max(points, (point) => point.y);
  const range = smallest.y > 0 && `; the largest is ${number(largest / smallest.y)} times that`;
  return { ring, key: el("span.smallest", null, `◯ smallest: ${number(smallest.y)} ${where}`, range) };
}

function curveMarks(curve, axis, { hasDots, isAlone }) {
  const { points, colour } = curve;
  const at = { x: "x", y: (point) => axis.place(point.y) };
  const isOrdinary = (point) => point && !axis.isSpecial(point.y);
  const isIsolated = (_, index) => !isOrdinary(points[index - 1]) && !isOrdinary(points[index + 1]);
  return [
    Plot.line(points, {
      x: "x", y: (point) => (isOrdinary(point) ? axis.place(point.y) : NaN), className: "curve",
      stroke: colour, strokeWidth: curve.isBold ? 2.4 : 1.5, strokeDasharray: curve.isDashed ? "5 3" : undefined,
    }),
    Plot.dot(points.filter((point, index) => isOrdinary(point) && ((hasDots && !curve.isReference) || isIsolated(point, index))), { ...at, fill: colour, r: 2.2, className: "dots" }),
    Plot.dot(points.filter((point) => point.y === 0 && !isOrdinary(point)), { ...at, stroke: colour, r: 3, className: "zero" }),
    Plot.dot(points.filter((point) => isSpoiled(point.y)), {
      ...at, symbol: "times", stroke: isAlone ? "var(--error)" : colour, strokeWidth: 2, r: 4, className: "nonfinite",
    }),
  ];
}

// A curve is {name, colour, points: [{x, y}]}, in the order of x. Of the options:
//   domain, flags, chosen   what the x axis covers and marks
//   nameOf                  says what an x is; with `hasNames`, also under the axis
//   pick, zoom              are told of a click or an arrow key, and of a drag
function curveChart(holder, allCurves, options) {
  const { heading, domain, flags = [], chosen, nameOf, hasNames, pick, zoom, height = 190 } = options;
  const isWithin = (point) => (point.end ?? point.x) >= domain[0] && point.x <= domain[1];
  const curves = allCurves.map((curve) => ({
    ...curve, points: curve.points.filter(isWithin).map((point) => ({ ...point, x: Math.max(point.x, Math.ceil(domain[0])) })),
  }));
  const points = curves.flatMap((curve) => curve.points);
  holder.classList.add("chart");
  if (!points.length) {
    const why = allCurves.some((curve) => curve.points.length) ? "Nothing was recorded in this stretch." : options.absent ?? "Not recorded.";
    holder.removeAttribute("tabindex");
    return fill(holder, el("div.head", null, el("h3", null, heading)), remark(why));
  }
  const places = d3.sort(new Set(points.map((point) => point.x)));
  const innerHeight = height - CHART_MARGINS.marginTop - CHART_MARGINS.marginBottom;
  const axis = verticalAxis(points.map((point) => point.y), { ...options, height: innerHeight });
  const marginLeft = Math.max(CHART_MARGINS.marginLeft, 14 + LETTER_WIDTH * d3.max(axis.labels.values(), (label) => label.length));
  const width = holder.clientWidth || 600;
  const innerWidth = width - marginLeft - CHART_MARGINS.marginRight;
  const smallest = options.marksSmallest ? smallestMark(curves, axis, nameOf) : {};
  const isChosenWithin = chosen != null && isWithin({ x: chosen });
  const chart = Plot.plot({
    width, height, ...CHART_MARGINS, marginLeft, ariaLabel: heading,
    x: { domain, label: null, ...(hasNames ? nameTicks(domain, innerWidth, nameOf) : stepTicks(domain, innerWidth)) },
    y: { domain: axis.domain, axis: null },
    marks: [
      Plot.gridY([...axis.labels.keys()]),
      Plot.axisY([...axis.labels.keys()], { tickFormat: (tick) => axis.labels.get(tick), label: null }),
      Plot.ruleX(isChosenWithin ? [chosen] : [], { stroke: "var(--ink)", strokeOpacity: 0.16, strokeWidth: 7, className: "chosen" }),
      flagMarks(flags, domain, innerWidth),
      d3.sort(curves, (curve) => !curve.isReference).map((curve) => curveMarks(curve, axis, { hasDots: places.length <= Math.min(MOST_DOTS, innerWidth / 5), isAlone: curves.length === 1 })),
      smallest.ring,
    ],
  });

  const placeAt = (left) => domain[0] + (left / innerWidth) * (domain[1] - domain[0]);
  const surface = el("div.surface", { style: `left:${marginLeft}px;width:${innerWidth}px` });
  followPointer(surface, {
    describe(left) {
      const x = nearest(places, placeAt(left));
      return [el("div", null, nameOf(x)), valuesAt(curves, x).map((reading) => el("div", null, reading))];
    },
    pick: pick && ((left) => pick(nearest(places, placeAt(left)))),
    zoom: zoom && ((from, to) => zoom(Math.round(placeAt(from)), Math.round(placeAt(to)))),
  });
  holder.tabIndex = 0;
  holder.onkeydown = (event) => {
    const next = {
      ArrowLeft: places.findLast((x) => x < (chosen ?? Infinity)), ArrowRight: places.find((x) => x > (chosen ?? -Infinity)),
      Home: places[0], End: places.at(-1),
    }[event.key];
    if (next == null || !pick || event.altKey) return;
    event.preventDefault();
    pick(next, { isSmallStep: true });
  };

  const inReadout = curves.length > MOST_IN_READOUT ? curves.filter((curve) => curve.isBold) : curves;
  let read = null; // the chosen place, or else the nearest that has a value
  if (isChosenWithin && inReadout.length) read = valuesAt(curves, chosen).length ? chosen : nearest(places, chosen);
  const keys = curves.filter((curve) => curve.name && !curve.isUnlisted).map((curve) =>
    el("span", null, el("b", { style: `color:${curve.colour}` }, curve.isDashed ? "╌╌ " : "── "), curve.name, !curve.points.length && " (none)"));
  fill(
    holder,
    el("div.head", null,
      el("h3", null, heading, axis.isLogarithmic && el("span.muted", null, " (log scale)")),
      el("span.readout", { "aria-live": "polite" }, read != null && [`${nameOf(read)}: `, valuesAt(inReadout, read)])),
    el("div.plot", null, chart, surface),
    el("div.legend", null, keys, smallest.key, options.legend));
}
