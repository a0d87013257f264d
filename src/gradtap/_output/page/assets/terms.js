"use strict";
// How the terms of a loss look, in a trace and in a run.

const OPPOSED = -0.5; // a cosine, as in _analysis/split.py
const COSINE_AXIS = { isLinear: true, including: [-1, 1] };
const COSINE_LEGEND = "At 1 two terms pull the same way; at -1 each undoes the other.";

// Beyond the colours that can be told apart they repeat, dashed.
function termStyle(place) {
  return { colour: PART_COLOURS[place % PART_COLOURS.length], isDashed: Math.floor(place / PART_COLOURS.length) % 2 === 1 };
}

function cosineSpan(cosine) {
  return el(cosine < OPPOSED ? "span.bad" : "span", null, Number.isFinite(cosine) ? fixed(cosine, 2) : "·");
}
