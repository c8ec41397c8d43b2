// What shows a concept: its shape, or its training examples, alone or beside the input.

import { failure, fill, h, modelLabelled, note, section, signed } from "./dom.js";
import { enlargeable, figure } from "./pictures.js";
import { shapeView } from "./shapes.js";
import { steadily } from "./steady.js";
import { excerpt } from "./texts.js";
import { exampleLabel, labelWord, statement, titleOf, worded } from "./wording.js";

const NONE = "This model keeps no examples of it.";

// An element that fills itself once the concept's details have come, or at once if they are here.
function later(tagAndClasses, model, id, build) {
  if (model.fetched.has(id)) return h(tagAndClasses, {}, build(model.fetched.get(id)));
  const element = h(tagAndClasses);
  const load = async () => {
    const content = await model.concept(id).then(build, (error) => failure(error, load));
    steadily(() => fill(element, content));
  };
  load();
  return element;
}

// `nearest` is an exemplar to point out, and `caveat` goes above them all. `label` and `row` are
// those of an explanation, to mark on a shape.
export function gallery(model, id, { nearest, caveat, label, row } = {}) {
  return later("div.gallery", model, id, ({ exemplars, shape }) => {
    if (shape) return shapeView(model, shape, { label, row });
    if (!exemplars.length) return note(NONE);
    return [caveat && note(caveat), exemplars[0].row ? rowTable(model, id, exemplars) : figures(model, id, exemplars, nearest)];
  });
}

export function termGallery(model, term, marks) {
  const caveat = worded(model, term).isAbsent
    ? `For contrast, these are examples where ${statement(model, model.concepts[term.conceptId]) || "it is present"}.`
    : term.activation < 0 && "This input has less of it than is typical. The examples have the most.";
  return gallery(model, term.conceptId, { ...marks, nearest: term.nearestExemplar, caveat });
}

function figures(model, id, exemplars, nearest) {
  return exemplars.map((one, index) => {
    const label = one.synthetic ? "synthetic" : exampleLabel(model, one.label);
    const caption = [one.label !== model.concepts[id].group || one.synthetic ? label : "", index === nearest && "nearest"];
    const face = one.text ? excerpt(one) : enlargeable(one, `An example: ${label}`, { box: one.box, close: true });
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
    line(labelWord(model), exemplars.map((one) => one.label), "th"),
    columns.map(({ name, title }) => line(title, exemplars.map((one) => one.row[name]), "td")),
  );
}

// The sections that set parts of the input beside the training examples that they resemble.
export function comparisons(model, { input, explanation: { terms } }) {
  const isPhrase = (term) => term.span && model.concepts[term.conceptId].measure === "similarity";
  return [
    termSection(model, "This looks like that", terms.filter((term) => term.box), (term) => looksLike(model, input, term)),
    termSection(model, "This phrase is like that phrase", terms.filter(isPhrase), (term) => readsLike(model, input, term)),
    model.text && termSection(model, "The nearest example", terms.filter((term) => "nearestExemplar" in term), (term) => nearestText(model, term)),
  ];
}

// For a picture whose terms have no patches.
export const largestExamples = (model, { explanation: { terms } }) =>
  model.image &&
  !terms.some((term) => term.box) &&
  termSection(model, "Examples of the largest terms", terms.slice(0, 3), (term) => termGallery(model, term));

function termSection(model, title, terms, build) {
  const heading = (term) => {
    const { name, value } = worded(model, term);
    return h("h4", {}, name, " ", h("span.value", {}, value), modelLabelled(term), h("span.amount", {}, signed(term.contribution)));
  };
  return terms.length > 0 && section(title, terms.map((term) => [heading(term), build(term)]));
}

// The input's patch beside the prototype, and where each lies.
function looksLike(model, input, { conceptId, conceptName: name, box, similarityMap: map }) {
  return later("div.match", model, conceptId, ({ exemplars: [source] }) => [
    figure(enlargeable(input, `Where ${name} matches`, { box, map }), "Where it matches"),
    figure(enlargeable(input, `The best match for ${name}`, { box, close: true }), "This part…"),
    source?.box
      ? [
          figure(enlargeable(source, `The prototype ${name}`, { box: source.box, close: true }), "…looks like that,"),
          figure(enlargeable(source, `The source of ${name}`, { box: source.box }), "from training"),
        ]
      : note(NONE),
  ]);
}

// The input's phrase beside the training passage that the prototype is.
const readsLike = (model, { text }, term) =>
  later("div.phrases", model, term.conceptId, ({ exemplars: [source] }) => [
    figure(excerpt({ text, span: term.span }), "This phrase…"),
    source ? figure(excerpt(source), `…is like that, from training (${exampleLabel(model, source.label)})`) : note(NONE),
  ]);

const nearestText = (model, term) =>
  later("div", model, term.conceptId, ({ exemplars: { [term.nearestExemplar]: nearest } }) =>
    figure(excerpt(nearest), `An example of ${exampleLabel(model, nearest.label)}`),
  );
