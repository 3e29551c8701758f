"use strict";
// Everything on the page is built from text nodes. No string is ever parsed as markup.

const DATA = JSON.parse(document.getElementById("data").textContent);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function show(element, ...children) {
  element.replaceChildren();
  fill(element, {}, children);
}

function figure(value) {
  if (value === null) return "–";
  const size = Math.abs(value);
  if (size && size < 1e-4) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
}
