"use strict";
// The page's data, and numbers and names as people read them. They are spelled as in _words.py.

const PAGE = JSON.parse(document.getElementById("data").textContent);
const HAS_TWO_SIDES = PAGE.sides.length > 1;
const SIDE_LETTERS = HAS_TWO_SIDES ? ["A", "B"] : [""];

const NOT_FINITE = { nan: NaN, inf: Infinity, "-inf": -Infinity };
const THREE_DIGITS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3, roundingMode: "halfEven" });
const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0, roundingMode: "halfEven" });

// JSON has no NaN or inf, so they come as strings.
function parsed(x) {
  return typeof x === "string" ? NOT_FINITE[x] : x;
}

function isPositive(x) {
  return x > 0 && x < Infinity;
}

function isSpoiled(x) {
  return x != null && !Number.isFinite(x);
}

function whole(x) {
  return x == null ? "·" : WHOLE.format(x + 0);
}

function number(x) {
  if (x == null) return "·";
  if (Number.isNaN(x)) return "NaN";
  if (!Number.isFinite(x)) return x > 0 ? "inf" : "-inf";
  if (x === 0) return "0";
  const size = Math.abs(x);
  if (size >= 1e-3 && size < 999.5) return THREE_DIGITS.format(x);
  if (size >= 999.5 && size < 1e5) return whole(x);
  return x.toExponential(1).replace("+", "");
}

function withDigits(x, digits) {
  if (!Number.isFinite(x) || x === 0) return number(x);
  const size = Math.abs(x);
  if (size >= 1e-3 && size < 1e5) return x.toLocaleString("en-US", { maximumSignificantDigits: digits });
  return x.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

// Numbers that stand side by side get as many digits as it takes to tell them apart, unless rounding is all that
// parts them.
function toldApart(values, tolerance = PAGE.difference?.tolerance ?? 1e-5) {
  const differ = (a, b) => Math.abs(a - b) > tolerance * Math.max(Math.abs(a), Math.abs(b));
  const hidesDifference = (texts) => texts.some((text, at) => differ(values[at], values[texts.indexOf(text)]));
  let texts = values.map(number);
  for (let digits = 3; digits <= 12 && hidesDifference(texts); digits++) {
    texts = values.map((x) => (x == null ? "·" : withDigits(x, digits)));
  }
  return texts;
}

// Never "-0.0".
function fixed(x, places) {
  return (Number(x.toFixed(places)) + 0).toFixed(places);
}

function percent(share) {
  if (!Number.isFinite(share)) return "·";
  if (share > 0 && share < 0.005) return "<1%";
  if (share >= 0.995 && share < 1) return ">99%";
  return `${whole(100 * share)}%`;
}

function bytes(amount) {
  if (amount < 1024) return `${amount} B`;
  const power = Math.min(Math.floor(Math.log2(amount) / 10), 4);
  return `${number(amount / 1024 ** power)} ${" KMGT"[power]}iB`;
}

function count(howMany, noun) {
  return `${whole(howMany)} ${noun}${howMany === 1 ? "" : "s"}`;
}

function firstFew(texts, most) {
  return (texts.length > most ? [...texts.slice(0, most), "…"] : texts).join(", ");
}

// "A: loss", or just "loss" where there is one side.
function ofSide(side, text, separator = ": ") {
  return [SIDE_LETTERS[side], text].filter(Boolean).join(separator);
}

// The root's name is empty, which a table can't show.
function title(address) {
  return !address || "#/".includes(address[0]) ? `(model)${address}` : address;
}

// ".mlp.act" for "h.0.mlp.act" inside "h.0".
function relative(address, outer) {
  return outer && address.startsWith(`${outer}.`) ? address.slice(outer.length) : address;
}

// A dotted name without some of its first parts. Numbers stay, since they are what tells layers apart.
function shortened(name, width) {
  const parts = name.split(".");
  for (let at = 0; at < parts.length - 1 && name.length > width; at++) {
    if (/^\d+$/.test(parts[at])) continue;
    parts[at] = "…";
    name = parts.join(".").replace(/\.?…(\.…)*\.?/g, "…");
  }
  if (name.length <= width) return name;
  const numbers = name.match(/^[\d.…]*\d(?=[.…])/)?.[0] ?? "";
  const start = numbers.length < width - 4 ? numbers : "";
  return `${start}…${name.slice(start.length + 1 - Math.max(2, width))}`;
}

// Leaves out the parts that all names begin with, up to the first number.
function withoutSharedStart(names) {
  let start = "";
  for (const part of names[0]?.split(".").slice(0, -1) ?? []) {
    if (/^\d+$/.test(part) || !names.every((name) => name.startsWith(`${start}${part}.`))) break;
    start += `${part}.`;
  }
  return start.length > 8 ? names.map((name) => `…${name.slice(start.length)}`) : names;
}
