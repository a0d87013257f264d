"use strict";
// Finds names by loose words or by globs.

function escapePattern(text) {
  return text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
}

// "1.attention" is not in "11.attention".
function wordPattern(word, anything = ".*") {
  const pieces = word.split(/(\*+|\?)/).map((piece) => {
    if (piece === "?") return ".";
    if (piece === "*") return anything;
    return piece.startsWith("*") ? ".*" : escapePattern(piece);
  });
  return (/^\d/.test(word) ? "(?<!\\d)" : "") + pieces.join("") + (/\d$/.test(word) ? "(?!\\d)" : "");
}

// The items in whose texts every word of the query is found. A glob is first read as a selector, in which * is one
// part of a name and ** any number, and is matched against a name's end.
function search(items, query, textsOf) {
  const words = query.trim().split(/\s+/).filter(Boolean);
  const matching = (patternOf) => {
    const patterns = words.map((word) => new RegExp(patternOf(word), "i"));
    return items.filter((item) => patterns.every((pattern) => textsOf(item).some((text) => pattern.test(text))));
  };
  const asSelector = (word) => (/[*?]/.test(word) ? `(^|[./])${wordPattern(word, "[^.]*")}(#\\d+)?$` : wordPattern(word));
  const found = matching(asSelector);
  return found.length ? found : matching((word) => wordPattern(word));
}

function searchBox(id, placeholder, change) {
  return el("input", { id, type: "search", placeholder, "aria-label": placeholder, oninput: (event) => change(event.target.value) });
}
