"use strict";
// The one selection. Every view draws itself from it, and it lives in the address, so reload and Back work.
//
//   side, pass, optimizer, rank, call, op, step   what is looked at
//   parameter, entry, kind, measure, quantity     which of its numbers
//   part, layer                                   a term or sample of a split, and where along the model
//   module                                        the top of the icicle of memory
//   from, to                                      the zoom
//   view                                          the section that it is about
//   finding                                       the finding that led here, if one did

const NUMERIC_FIELDS = ["side", "pass", "optimizer", "rank", "op", "step", "from", "to", "finding"];

let selection = {};
let navigation;
const views = [];

// `draw` runs whenever one of the `fields` changes.
function addView(fields, draw) {
  views.push({ fields, draw });
}

// A small step, as by an arrow key, is not one that Back undoes.
function select(changes, { isSmallStep = false } = {}) {
  const isOnlyZoom = Object.keys(changes).every((field) => field === "from" || field === "to");
  apply({ ...selection, finding: isOnlyZoom ? selection.finding : null, ...changes });
  writeAddress(isSmallStep);
}

// Leaves nothing of the earlier selection, and brings the new one into sight.
function selectWhole(wanted) {
  apply(wanted);
  writeAddress(false);
  revealEvidence();
}

function apply(wanted, { redrawAll = false } = {}) {
  const earlier = selection;
  const focused = document.activeElement?.id;
  selection = navigation.complete(wanted);
  for (const { fields, draw } of views) {
    if (redrawAll || fields.some((field) => (selection[field] ?? null) !== (earlier[field] ?? null))) draw();
  }
  if (focused && document.activeElement === document.body) {
    document.getElementById(focused)?.focus({ preventScroll: true });
  }
}

function writeAddress(replaces) {
  const address = `#${new URLSearchParams(Object.entries(selection).filter(([, value]) => value != null))}`;
  if (address === location.hash) return;
  try {
    history[replaces ? "replaceState" : "pushState"](null, "", address);
  } catch {
    // A notebook's frame has no address of its own.
  }
}

function readAddress() {
  if (location.hash.length < 2) return navigation.opening();
  const wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  for (const field of NUMERIC_FIELDS) {
    wanted[field] = /^-?\d+$/.test(wanted[field]) ? Number(wanted[field]) : null;
  }
  return wanted;
}

// The part of the window that the bars at its top and bottom leave free.
function freeSpan() {
  const heightOf = (id) => document.getElementById(id)?.offsetHeight ?? 0;
  return [heightOf("toolbar") + 6, innerHeight - heightOf("shown") - 6];
}

// Scrolls the page as little as it takes to show an element, or the top `height` of it.
function bringIntoSight(element, height = element.offsetHeight) {
  const [top, bottom] = freeSpan();
  const box = element.getBoundingClientRect();
  const needed = Math.min(height, box.height, bottom - top);
  if (box.top < top) scrollBy(0, box.top - top);
  else if (box.top + needed > bottom) scrollBy(0, box.top + needed - bottom);
}

function scrollToTop(section) {
  scrollBy(0, section.getBoundingClientRect().top - freeSpan()[0]);
}

// The section goes to the top of the window, unless the evidence in it would then be out of sight.
function revealEvidence() {
  document.querySelector(".evidence")?.classList.remove("evidence");
  const { section, evidence } = navigation.evidence();
  const [top, bottom] = freeSpan();
  scrollToTop(section);
  if (!evidence) return;
  evidence.classList.add("evidence");
  const box = evidence.getBoundingClientRect();
  if (box.bottom > bottom) scrollBy(0, box.top - Math.max(top, (top + bottom - box.height) / 2));
}

// `complete` turns any wish into a valid selection, `opening` gives the first one, `ofFinding` that of a finding, and
// `evidence` the elements that show the present one.
function startNavigation(functions) {
  navigation = functions;
  apply(readAddress(), { redrawAll: true });
  if (location.hash.length > 1) revealEvidence();
  addEventListener("popstate", () => apply(readAddress()));
  let width = VIEW.clientWidth;
  new ResizeObserver(() => {
    if (VIEW.clientWidth === width) return;
    width = VIEW.clientWidth;
    requestAnimationFrame(() => apply(selection, { redrawAll: true }));
  }).observe(VIEW);
}
