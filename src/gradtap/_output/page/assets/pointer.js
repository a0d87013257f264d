"use strict";
// What the pointer does on a chart: values beside it, a click that chooses, and a drag that zooms.

const TIP = document.getElementById("tip");
const LEAST_DRAG = 8; // pixels

function showTip(left, top, ...content) {
  fill(TIP, content);
  TIP.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = TIP;
  const room = document.documentElement.clientWidth;
  TIP.style.left = `${Math.max(4, left + width + 18 < room ? left + 14 : left - width - 14)}px`;
  TIP.style.top = `${Math.max(4, top + height + 18 < innerHeight ? top + 14 : top - height - 14)}px`;
}

function hideTip() {
  TIP.hidden = true;
}

// `surface` lies over the plotted area. `describe` and `pick` are given a place on it, in pixels, and `zoom` two lefts.
function followPointer(surface, { describe, pick, zoom }) {
  const band = el("div.band", { hidden: "" });
  surface.append(band);
  let start = null;
  function placeOf(event) {
    const box = surface.getBoundingClientRect();
    return [Math.max(0, Math.min(box.width - 0.01, event.clientX - box.left)), event.clientY - box.top];
  }
  const isDrag = (left) => zoom && start != null && Math.abs(left - start) >= LEAST_DRAG;
  surface.onpointerdown = (event) => {
    if (event.button !== 0) return;
    [start] = placeOf(event);
    surface.setPointerCapture(event.pointerId);
  };
  surface.onpointermove = (event) => {
    const [left, top] = placeOf(event);
    band.hidden = !isDrag(left);
    if (isDrag(left)) Object.assign(band.style, { left: `${Math.min(start, left)}px`, width: `${Math.abs(left - start)}px` });
    const content = describe(left, top);
    if (content) showTip(event.clientX, event.clientY, content);
    else hideTip();
  };
  surface.onpointerup = (event) => {
    if (start == null) return;
    const [left, top] = placeOf(event);
    const span = isDrag(left) && d3.extent([start, left]);
    [start, band.hidden] = [null, true];
    hideTip();
    if (span) zoom(...span);
    else pick?.(left, top);
  };
  surface.onpointerleave = surface.onpointercancel = () => {
    [start, band.hidden] = [null, true];
    hideTip();
  };
}

addEventListener("scroll", hideTip, { capture: true, passive: true });
addEventListener("focusout", hideTip);
