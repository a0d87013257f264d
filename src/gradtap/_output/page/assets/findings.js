"use strict";
// Each finding's "show" button, and the bar that keeps its words in sight beside the evidence.

function shownFinding() {
  return PAGE.findings[selection.finding] ?? null;
}

// The findings that the page has a place for.
const PLACED_FINDINGS = PAGE.findings.filter((finding) => finding.evidence);

function showFinding(index) {
  selectWhole({ ...navigation.ofFinding(PAGE.findings[index]), finding: index });
}

function badge(finding) {
  return el(`span.badge.${finding.severity}`, null, finding.severity);
}

function backToFinding() {
  const button = document.querySelector(`[data-finding="${selection.finding}"]`);
  button.closest("details")?.setAttribute("open", "");
  select({ finding: null });
  button.closest("article").scrollIntoView({ block: "center" });
  button.focus({ preventScroll: true });
}

function drawShownFinding() {
  const bar = document.getElementById("shown");
  const finding = shownFinding();
  document.querySelector(".evidence")?.classList.remove("evidence");
  bar.hidden = !finding;
  if (!finding) return;
  bar.className = `finding ${finding.severity}`;
  fill(
    bar,
    el("div.head", null,
      el("b", null, badge(finding), " ", ofSide(finding.side, finding.headline)),
      el("span.size", null, link("back to the findings", backToFinding), " ", link("close", () => select({ finding: null })))),
    sourceLine(finding.site),
    el("p", { title: finding.cause }, finding.cause));
}

for (const button of document.querySelectorAll("[data-finding]")) {
  button.hidden = false;
  button.onclick = () => showFinding(Number(button.dataset.finding));
}
addView(["finding"], drawShownFinding);
