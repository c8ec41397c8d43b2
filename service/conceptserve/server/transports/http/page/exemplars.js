// What shows a concept: its shape, or its training examples, alone or beside the input.

import { fill, h, modelLabelled, note, signed } from "./dom.js";
import { figure, view } from "./pictures.js";
import { shapeView } from "./shapes.js";
import { excerpt } from "./texts.js";

const NONE = "This model keeps no examples of it.";

// An element that fills itself once the concept's details have come.
function later(tagAndClasses, model, id, build) {
  const element = h(tagAndClasses);
  model.concept(id).then(
    (details) => fill(element, build(details)),
    (error) => fill(element, note(error.message)),
  );
  return element;
}

// For a term, `nearest` is its nearest exemplar, and `label` and `row` are those that it explains.
export function gallery(model, id, { nearest, label, row, isBelowTypical } = {}) {
  return later("div.gallery", model, id, ({ exemplars, shape }) => {
    if (shape) return shapeView(shape, { label, row });
    if (!exemplars.length) return note(NONE);
    return [
      isBelowTypical && note("This input has less of it than is typical. The examples have the most."),
      exemplars[0].row ? rowTable(model, id, exemplars) : figures(model, id, exemplars, nearest),
    ];
  });
}

function figures(model, id, exemplars, nearest) {
  return exemplars.map((one, index) => {
    const label = one.synthetic ? "synthetic" : one.label;
    const caption = [label !== model.concepts[id].group && label, index === nearest && "nearest"];
    const face = one.text ? excerpt(one) : view(one, `An example: ${label}`, { box: one.box, close: true });
    return figure(face, caption.filter(Boolean).join(", "));
  });
}

function rowTable(model, id, exemplars) {
  const own = model.concepts[id].columns.map((index) => model.columns[index]);
  const columns = [...new Set([...own, ...model.columns])].slice(0, 8);
  const line = (name, cells, tag) =>
    h("tr", {}, h("th", { scope: "row" }, name), cells.map((cell) => h(tag, {}, String(cell ?? "–"))));
  return h(
    "table",
    {},
    h("caption", {}, model.concepts[id].rule ? "Training rows that it decides" : "Training rows where it is strongest"),
    line("", exemplars.map((one) => one.label), "th"),
    columns.map(({ name }) => line(name, exemplars.map((one) => one.row[name]), "td")),
  );
}

// A row for each term: the input's patch beside the prototype, and where each lies.
export function looksLike(model, input, terms) {
  return terms.map((term) => {
    const { box, similarityMap: map, conceptName: name } = term;
    const pairs = later("div.match", model, term.conceptId, ({ exemplars: [source] }) => [
      figure(view(input, `Where ${name} matches`, { box, map }), "Where it matches"),
      figure(view(input, `The best match for ${name}`, { box, close: true }), "This part…"),
      source?.box
        ? [
            figure(view(source, `The prototype ${name}`, { ...source, close: true }), "…looks like that,"),
            figure(view(source, `The source of ${name}`, source), "from training"),
          ]
        : note(NONE),
    ]);
    return [termHeading(term), pairs];
  });
}

// A row for each term: the input's phrase beside the training passage that the prototype is.
export function readsLike(model, { text }, terms) {
  return terms.map((term) => [
    termHeading(term),
    later("div.phrases", model, term.conceptId, ({ exemplars: [source] }) => [
      figure(excerpt({ text, span: term.span }), "This phrase…"),
      source ? figure(excerpt(source), `…is like that, from training (${source.label})`) : note(NONE),
    ]),
  ]);
}

export const nearestText = (model, term) => [
  termHeading(term),
  later("div", model, term.conceptId, ({ exemplars: { [term.nearestExemplar]: nearest } }) =>
    figure(excerpt(nearest), `An example of ${nearest.label}`),
  ),
];

const termHeading = (term) =>
  h("h4", {}, term.conceptName, " ", h("span.value", {}, term.value), modelLabelled(term), h("span.amount", {}, signed(term.contribution)));
