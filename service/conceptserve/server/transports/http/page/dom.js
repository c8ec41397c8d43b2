// Building the page. Strings only ever become text nodes, so no name in a user's data is markup.

export const $ = (selector) => document.querySelector(selector);

export function h(tagAndClasses, properties = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  fill(element, ...children); // first, since a select takes a value only once it has options
  for (const [name, value] of Object.entries(properties)) {
    if (name === "style") Object.assign(element.style, value);
    else if (/^(aria-|data-|role$)/.test(name)) element.setAttribute(name, value);
    else element[name] = value;
  }
  return element;
}

export function svg(tagAndClass, attributes, ...children) {
  const [tag, name] = tagAndClass.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const pair of Object.entries({ ...attributes, ...(name && { class: name }) })) element.setAttribute(...pair);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

// Replaces the children. Focus moves to the new element with the same data-key.
export function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  if (!focused) return;
  const replacement = [...element.querySelectorAll("[data-key]")].find((e) => e.dataset.key === focused);
  (replacement ?? element).focus({ preventScroll: true });
}

export const button = (key, text, onclick, classes = "") =>
  h(`button${classes}`, { type: "button", "data-key": key, onclick }, text);

export const options = (values, textOf = String) => values.map((value) => h("option", { value }, textOf(value)));

export const section = (title, ...children) => h("section", {}, h("h3", {}, title), children);

export const note = (...text) => h("p.note", {}, text);

// When the server is back after a failure, the page presses every such button itself.
export const retryButton = (error, retry) => error.mayPass && h("button.retry", { type: "button", onclick: retry }, "Try again");

export const failure = (error, retry, message = error.message) =>
  h("p.alert.failure", { role: "alert" }, h("span", {}, message), retryButton(error, retry));

// `left` and `width` are shares of the whole track.
export const bar = (left, width, kind) =>
  h("span.track", { "aria-hidden": true }, h(`span.bar.${kind}`, { style: { left: `${100 * left}%`, width: `${100 * width}%` } }));

// Two decimals, unless the amount is large, or so small that they would hide it.
export function signed(amount) {
  const size = Math.abs(amount);
  const digits = size >= 1e-4 && size < 0.005 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 };
  const text = size < 1e-4 || (size >= 0.005 && size < 1000) ? size.toFixed(2) : size.toLocaleString("en", digits);
  return size >= 1e-4 ? (amount < 0 ? "−" : "+") + text : text;
}

export const plain = (amount) => signed(amount).replace("+", "");

// Makes the list's column of amounts as wide as the longest, so that every row's track is alike.
export function fitAmounts(list) {
  const lengths = [...list.querySelectorAll(":scope > li > .amount, .step > .amount")].map((one) => one.textContent.length);
  list.style.setProperty("--amounts", `${0.7 * Math.max(...lengths)}em`);
  return list;
}

// Never rounds to 0% or 100%.
export function percent(share) {
  if (share >= 0.9995) return ">99.9%";
  return share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

// The tag of a concept or a term that a model, and not a person, matched to its name.
export const modelLabelled = (one) =>
  one?.modelLabelled && h("span.tag", { title: "A model matched it to this name, which may be wrong." }, "model-labelled");
