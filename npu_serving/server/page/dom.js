// Making and updating elements. A string is always text: nothing here parses HTML.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...present(children));
  return element;
}

const present = (nodes) => nodes.flat(Infinity).filter((node) => node || node === 0);

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const badge = (text, tone) => html("span", { class: `badge ${tone}` }, text);

export const remark = (title, text, tone) =>
  html("p", { class: `remark ${tone}` }, html("strong", {}, `${title}: `), text);

/** Changes only what differs, so that a selection, the focus and scrolling outlast a refresh. */
export function show(parent, ...children) {
  adopt(parent, html("div", {}, children));
}

function adopt(old, fresh) {
  const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
  news.forEach((node, at) => (olds[at] ? update(olds[at], node) : old.append(node)));
  for (const node of olds.slice(news.length)) node.remove();
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old instanceof Text) {
    old.replaceWith(fresh);
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  adopt(old, fresh);
}

/** `choices` are [value, text]. What was chosen stays so while it is among them. */
export function offer(select, choices) {
  const chosen = select.value;
  show(select, choices.map(([value, text]) => html("option", { value }, text)));
  select.selectedIndex = Math.max(choices.findIndex(([value]) => value === chosen), 0);
}
