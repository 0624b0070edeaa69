// Building elements and spelling numbers. Strings only ever become text nodes.

export const $ = (id) => document.getElementById(id);

// el("span.pill.ready", "ready"). Children that are empty, false or 0 are left out.
export function el(shape, ...children) {
  const [tag, ...classes] = shape.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const titled = (title, element) => Object.assign(element, { title });

export function placed(element, left, width) {
  Object.assign(element.style, { left: `${100 * left}%`, width: `${100 * width}%` });
  return element;
}

// Leaves alone what has not changed, so that a selection, a tooltip or the focus survives the next update.
export function show(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// A long list shows its first few, until its button is pressed.
export function shortener(button, few, redraw) {
  let all = false;
  button.addEventListener("click", () => {
    all = !all;
    redraw();
  });
  return (items) => {
    button.hidden = items.length <= few;
    say(button, all ? "Show fewer" : `Show all ${count(items.length)}`);
    return all ? items : items.slice(0, few);
  };
}

export const count = (value) => Math.round(value).toLocaleString("en");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const rounded = (value) => (value < 9.95 ? String(Number(value.toFixed(1))) : count(value));

export function duration(ms) {
  if (ms < 999.5) return `${rounded(ms)} ms`;
  const s = ms / 1000;
  if (s < 120) return `${Number(s.toFixed(s < 10 ? 2 : 1))} s`;
  if (s < 7200) return `${rounded(s / 60)} min`;
  return s < 172800 ? `${rounded(s / 3600)} h` : `${rounded(s / 86400)} days`;
}

function scaled(value, base, units) {
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(value) / Math.log(base))));
  return `${rounded(value / base ** power)} ${units[power]}`;
}

export const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
export const speed = (bytesPerS) => scaled(bytesPerS, 1000, ["B/s", "kB/s", "MB/s", "GB/s"]);

export const facts = (pairs) =>
  el("dl", pairs.filter((pair) => pair[1]).map(([name, value]) => el("div", el("dt", name), el("dd", value))));
