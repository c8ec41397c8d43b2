// Showing texts: a passage among its neighbouring words, and the input with its terms' passages.

import { fill, h, signed } from "./dom.js";
import { worded } from "./wording.js";

const NEIGHBOURS = 60; // characters that are shown on each side of a passage
const SHORTEST_FOLD = 300; // characters; hiding fewer saves no room
const LETTERS = new Intl.Segmenter();

// The server counts code points, and JavaScript counts UTF-16 units, of which an emoji has two.
export const characterCount = (text) => Array.from(text).length;

function inUnits(text, { start, end }) {
  const forward = (at, count) => {
    for (; count > 0; count--) at += text.codePointAt(at) > 0xffff ? 2 : 1;
    return at;
  };
  const from = forward(0, start);
  return [from, forward(from, end - start)];
}

// The nearest place at or before `at` where a cut splits no accented letter or emoji. A word is
// kept whole too, unless it is very long.
function cutNear(text, at) {
  if (at <= 0 || at >= text.length) return at <= 0 ? 0 : text.length;
  const { index } = LETTERS.segment(text).containing(at);
  const rest = text.slice(Math.max(index - 20, 0), index).match(/\S*$/u)[0].length;
  return rest < 20 ? index - rest : index;
}

// A passage with the words around it. Without a span, the beginning of the text.
export function excerpt({ text, span }, neighbours = NEIGHBOURS) {
  const [from, to] = span ? inUnits(text, span) : [0, 0];
  const first = Math.min(cutNear(text, from - neighbours), from);
  const last = Math.max(cutNear(text, to + (span ? neighbours : 5 * neighbours)), to);
  return h(
    "span.excerpt",
    { dir: "auto" },
    first > 0 && "…",
    text.slice(first, from),
    span && h("mark", {}, text.slice(from, to)),
    text.slice(to, last).trimEnd(), // or the ellipsis may wrap by itself
    last < text.length && "…",
  );
}

// The text, cut wherever a passage begins or ends, so that each piece has one set of terms.
function pieces(text, terms) {
  const passages = terms.filter((term) => term.span).map((term) => [term, ...inUnits(text, term.span)]);
  const cuts = [...new Set([0, text.length, ...passages.flatMap(([, ...ends]) => ends)])].sort((a, b) => a - b);
  return cuts.slice(1).map((to, index) => {
    const own = passages.filter(([, start, end]) => start < to && to <= end).map(([term]) => term);
    return { words: text.slice(cuts[index], to), own, sum: own.reduce((sum, term) => sum + term.contribution, 0) };
  });
}

// Words between passages. The middle of a long stretch stays hidden until it is asked for.
function folded(words) {
  if (words.length < SHORTEST_FOLD + 4 * NEIGHBOURS) return words;
  const [from, to] = [cutNear(words, 2 * NEIGHBOURS), cutNear(words, words.length - 2 * NEIGHBOURS)];
  const [hidden, place] = [words.slice(from, to), h("span", { tabIndex: -1 })];
  const onclick = () => {
    fill(place, hidden);
    place.focus({ preventScroll: true });
  };
  const name = `Show ${characterCount(hidden).toLocaleString("en")} more characters`;
  fill(place, h("button.fold", { type: "button", dir: "ltr", onclick }, name));
  return [words.slice(0, from), place, words.slice(to)];
}

// The whole input. `open` is the id of the open term, and `toggle(id)` changes it.
export function markedText(model, text, terms, { open, toggle }) {
  const all = pieces(text, terms);
  const largest = Math.max(...all.map(({ sum }) => Math.abs(sum)));
  const mark = ({ words, own, sum }, index) => {
    const ids = own.map((term) => term.conceptId);
    const onclick = () => toggle(ids[ids.indexOf(open) + 1] ?? open); // each of its terms in turn
    const element = h(`mark.${sum < 0 ? "against" : "for"}`, { role: "button", tabIndex: 0, onclick }, words);
    element.title = own.map((term) => `${worded(model, term).name} ${signed(term.contribution)}`).join("\n");
    Object.assign(element.dataset, { key: `passage ${index}`, terms: ids.join(" ") });
    element.style.setProperty("--strength", Math.abs(sum) / (largest || 1));
    element.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      onclick();
    };
    return element;
  };
  const parts = all.map((piece, index) => (piece.own.length ? mark(piece, index) : folded(piece.words)));
  return h("div.marked", { role: "group", "aria-label": "The text that was explained" }, parts);
}

// Pointing at a term or a passage in `panel`, or giving it focus, lights up the other.
export function linkPassages(panel) {
  const light = (target) => {
    const source = target?.closest("[data-terms]");
    const ids = source?.dataset.terms.split(" ") ?? [];
    const isMark = source?.matches("mark");
    for (const one of panel.querySelectorAll("[data-terms]")) {
      const isLinked = one.matches("mark") !== isMark && one.dataset.terms.split(" ").some((id) => ids.includes(id));
      one.classList.toggle("lit", isLinked);
    }
    panel.querySelector(".marked")?.classList.toggle("narrowed", isMark === false);
    reveal(panel.querySelector("mark.lit"));
  };
  panel.onpointerover = ({ target }) => light(target);
  panel.onpointerleave = () => light(panel.querySelector(":focus"));
  panel.addEventListener("focusin", ({ target }) => {
    light(target);
    reveal(target.closest("mark")); // opening a term draws the text again, from its top
  });
  panel.addEventListener("focusout", () => light());
}

// Scrolls only the box, since scrolling the page would move the term from under the pointer.
function reveal(mark) {
  if (!mark) return;
  const box = mark.parentElement;
  const [inner, outer] = [mark.getBoundingClientRect(), box.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) box.scrollTop += inner.top - outer.top - outer.height / 3;
}
