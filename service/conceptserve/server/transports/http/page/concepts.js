// Every concept of a model, a page at a time, with a search.

import { button, fill, h, modelLabelled, note } from "./dom.js";
import { gallery } from "./exemplars.js";
import { inOrder, overview } from "./overview.js";

const PAGE = 24;

export function conceptBrowser(model) {
  const [list, count] = [h("div", { tabIndex: -1 }), h("p.note", { role: "status" })];
  const search = h("input", { type: "search", oninput: () => show(PAGE) });
  const [cards, concepts] = [new Map(), inOrder(model)];

  function card({ id, name, group, disabled }) {
    if (!cards.has(id)) {
      const aside = !name.startsWith(group) && h("span.value", {}, group);
      const title = h("h3", {}, name, " ", aside, disabled && h("span.tag", {}, "switched off"), modelLabelled(model.concepts[id]));
      cards.set(id, h("li.panel", {}, title, gallery(model, id)));
    }
    return cards.get(id);
  }

  function show(most) {
    const wanted = search.value.trim().toLowerCase();
    const found = concepts.filter((c) => `${c.name}\n${c.group}`.toLowerCase().includes(wanted));
    count.textContent = `${found.length} of ${model.concepts.length} concepts`;
    fill(
      list,
      h("ul.concepts", {}, found.slice(0, most).map(card)),
      found.length > most && button("more", "More concepts", () => show(most + PAGE)),
    );
  }

  show(PAGE);
  return h(
    "div",
    {},
    h("h2", {}, "What the model looks for"),
    note("A curve or examples show what a concept responds to. They don’t prove that it means what it seems to."),
    overview(model),
    h("div.heading", {}, h("label.control", {}, "Search", search), count),
    list,
  );
}
