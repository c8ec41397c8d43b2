// Every concept of a model, a page at a time, with a search.

import { button, fill, h, modelLabelled, note } from "./dom.js";
import { gallery } from "./exemplars.js";
import { inOrder, overview } from "./overview.js";
import { conceptTitle, statement } from "./wording.js";

const PAGE = 24;

// Without case, accents or anything between words, so that "cell size" finds cell_size and CellSize.
const folded = (text) => text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f _=-]/g, "");

export function conceptBrowser(model) {
  const [list, count] = [h("ul.concepts"), h("p.note", { role: "status" })];
  const search = h("input", { type: "search", oninput: find });
  const more = button("more", "More concepts", () => addPage()[0].focus({ preventScroll: true }), ".more");
  const [cards, concepts] = [new Map(), inOrder(model)];
  const names = (one) => [one.name, one.group, conceptTitle(model, one), statement(model, one), ...one.columns.map((i) => model.columns[i].name)];
  const searched = concepts.map((one) => folded(names(one).filter(Boolean).join("\n")));
  let found;

  function card(concept) {
    const { id, name, group, disabled } = concept;
    if (!cards.has(id)) {
      const aside = !name.startsWith(group) && h("span.value", {}, group);
      const title = h("h3", {}, conceptTitle(model, concept), " ", aside, disabled && h("span.tag", {}, "switched off"), modelLabelled(concept));
      cards.set(id, h("li.panel", { tabIndex: -1, "data-key": `concept ${id}` }, title, gallery(model, id)));
    }
    return cards.get(id);
  }

  // The cards that are there already stay untouched, and so the page doesn't move.
  function addPage() {
    const added = found.slice(list.children.length, list.children.length + PAGE).map(card);
    list.append(...added);
    more.hidden = list.children.length === found.length;
    return added;
  }

  function find() {
    const wanted = folded(search.value);
    found = concepts.filter((_, index) => searched[index].includes(wanted));
    count.textContent = `${found.length} of ${concepts.length} concepts`;
    fill(list);
    addPage();
  }

  find();
  return h(
    "div",
    {},
    h("h2", {}, "What the model looks for"),
    note("A curve or examples show what a concept responds to. They don’t prove that it means what it seems to."),
    overview(model),
    h("div.heading", {}, h("label.control", {}, "Search", search), count),
    list,
    more,
  );
}
