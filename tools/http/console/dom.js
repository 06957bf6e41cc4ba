// Builds elements, and brings the page in line with them.
//
// Strings become text nodes and are never parsed, so whatever comes from the node stays text. A node
// that has not changed is left alone, so a selection, the focus and a click outlive a refresh.

const SVG_TAGS = new Set(["svg", "path"]);

export const byId = (id) => document.getElementById(id);

// `tag` may carry classes, as in "span.badge.bad". Siblings are told apart by a `key` attribute.
export function element(tag, ...parts) {
  const [name, ...classes] = tag.split(".");
  const made = SVG_TAGS.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  if (classes.some(Boolean)) made.classList.add(...classes.filter(Boolean));
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [attribute, value] of Object.entries(attributes)) {
    if (value != null) made.setAttribute(attribute, value);
  }
  for (const node of nodesOf(parts)) made.append(node);
  return made;
}

// A link that can be dragged cannot have its text selected.
export const link = (href, text, classes = "") => element(`a.${classes}`, { href, draggable: "false" }, text);

// A message of the node's, which puts commands in backticks.
export const prose = (text) => text?.split(/`([^`]+)`/).map((part, place) => (place % 2 ? element("code", part) : part));

// A channel's name is never cut, and a long one wraps at its dots.
export const dotted = (name) => name.split(/(?<=\.)/).map((part, place) => [place > 0 && element("wbr"), part]);

// Pairs of a term and its value. A pair with no value is left out.
export const facts = (pairs) =>
  element("dl", pairs.map(([term, value]) =>
    nodesOf([value]).length > 0 && element("div", { key: term }, element("dt", term), element("dd", value))));

export function render(id, ...parts) {
  patchChildren(byId(id), nodesOf(parts));
}

export function hasSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function nodesOf(parts) {
  return parts
    .flat(Infinity)
    .filter((part) => part != null && part !== false && part !== "")
    .map((part) => (part instanceof Node ? part : new Text(part)));
}

function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return node;
  if (node instanceof Text) return Object.assign(node, { data: fresh.data });
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, [...fresh.childNodes]);
  return node;
}

function patchChildren(parent, wanted) {
  const keyOf = (node, place) => node.getAttribute?.("key") ?? place;
  const present = new Map([...parent.childNodes].map((node, place) => [keyOf(node, place), node]));
  const nodes = wanted.map((fresh, place) => {
    const node = present.get(keyOf(fresh, place));
    present.delete(keyOf(fresh, place));
    return node?.nodeName === fresh.nodeName ? patch(node, fresh) : fresh;
  });
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  if (nodes.length) arrange(parent, nodes);
}

// Moving a node takes the selection and the focus from it, so the others move around that one.
function arrange(parent, nodes) {
  const { isCollapsed, anchorNode } = getSelection();
  const inUse = isCollapsed ? document.activeElement : anchorNode;
  const pivot = Math.max(0, nodes.findIndex((node) => node.contains(inUse)));
  if (nodes[pivot].parentNode !== parent) parent.prepend(nodes[pivot]);
  for (let at = pivot - 1; at >= 0; at--) {
    if (nodes[at].nextSibling !== nodes[at + 1]) nodes[at + 1].before(nodes[at]);
  }
  for (let at = pivot + 1; at < nodes.length; at++) {
    if (nodes[at].previousSibling !== nodes[at - 1]) nodes[at - 1].after(nodes[at]);
  }
}
