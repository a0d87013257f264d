"use strict";
// Links to the sections of a page that is longer than its window.

const contents = el("nav.controls", { id: "contents", "aria-label": "Sections" });

// `sections` is a list of [name, element].
function drawContents(sections) {
  const shown = sections.filter(([, section]) => section.isConnected && !section.hidden);
  const links = shown.map(([name, section]) => link(name, () => scrollToTop(section)));
  fill(contents, shown.length > 1 && [el("span.muted", null, "On this page:"), links]);
}
