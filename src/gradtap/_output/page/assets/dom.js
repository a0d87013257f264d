"use strict";
// Makes elements. Users' text only ever enters the page as text nodes.

const VIEW = document.getElementById("view");
const SIDE_COLOURS = ["var(--a)", "var(--b)"];
const PART_COLOURS = ["var(--a)", "var(--b)", "var(--good)", "var(--rewrite)", "var(--error)", "var(--ink)"];

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}

// el("td.text", {colspan: 2}, "a", child). Children that are null or false are left out.
function el(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  for (const [key, setting] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) node[key] = setting;
    else if (setting != null) node.setAttribute(key, setting);
  }
  for (const child of present(children)) node.append(child);
  return node;
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of present(children)) node.append(child);
}

// A name that wraps before a dot, and not within a word.
function dotted(name) {
  return name.split(/(?=\.)/).map((part, at) => [at > 0 && el("wbr"), part]);
}

function remark(...children) {
  return el("p.muted", null, children);
}

function numberSpan(x, text = number(x)) {
  return el(isSpoiled(x) ? "span.bad" : "span", null, text);
}

function sourceLine(site, role = "") {
  if (!site) return null;
  return el("div.line", { title: `${site.label} ${site.source}` }, role, el("span.place", null, site.label), " ", el("code", null, site.source));
}

function link(text, onclick, attributes) {
  return el("button.link", { ...attributes, onclick }, text);
}

function swatch(background) {
  return el("span.swatch", { style: `background:${background}` });
}

function sideHeading(side) {
  if (!HAS_TWO_SIDES) return null;
  return el(`h3.side${side}`, null, ofSide(side, PAGE.sides[side].name));
}

// `options` is a list of [value, text].
function chooser(label, id, options, chosen, change) {
  const box = el("select", { id }, options.map(([, text], at) => el("option", { value: at }, text)));
  box.selectedIndex = options.findIndex(([value]) => value === chosen);
  box.onchange = () => change(options[box.selectedIndex][0]);
  return el("label", null, `${label} `, box);
}

// Scrolls a box, but not the page, until `top` to `top + height` of its content is in sight.
function scrollWithin(box, top, height, covered = 0) {
  if (top < box.scrollTop + covered || top + height > box.scrollTop + box.clientHeight) {
    box.scrollTop = top - box.clientHeight / 2;
  }
}

document.getElementById("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
};
