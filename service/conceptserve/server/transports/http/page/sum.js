// The section that says why: which sum is explained, its waterfall, and the open term's details.

import { correctedRow, termControl } from "./corrections.js";
import { button, h, note, options } from "./dom.js";
import { termGallery } from "./exemplars.js";
import { excerpt, markedText } from "./texts.js";
import { thresholdOf } from "./verdict.js";
import { waterfall } from "./waterfall.js";
import { className } from "./wording.js";

export function sumSection(model, reply, { terms, open, toggle, correct, ask }) {
  const { explanation, input, topK } = reply;
  const details = (term) => [
    term.span && h("p", {}, h("span.note", {}, "In this text: "), excerpt({ text: input.text, span: term.span })),
    termControl(model, term, reply, correct),
    termGallery(model, term, { label: explanation.label, row: correctedRow(reply) }),
  ];
  const threshold = model.positive ? reply.threshold : thresholdOf(model, explanation.label);
  return h(
    "section",
    {},
    h("div.heading", {}, h("h3", {}, why(model, reply)), subjectControl(model, reply, ask)),
    model.text && markedText(model, input.text, explanation.terms, { open, toggle }),
    waterfall(model, { ...explanation, terms }, { open, toggle, details, threshold }),
    h(
      "div.heading",
      {},
      note("These are the model’s own terms, and they add up to its score."),
      explanation.remainder !== 0 && button("more", "More terms", () => ask({ topK: topK + 10 })),
    ),
  );
}

// The terms after a correction, with the open one still in its row, so that its control stays put.
// If it is no longer listed, a term for the same columns takes over, or else it stays as a stub.
export function holding(model, open, before, { terms, isRule }) {
  const rank = before.findIndex((term) => term.conceptId === open);
  if (rank < 0) return { terms, open };
  const columnsOf = (term) => String(model.concepts[term.conceptId].columns);
  const { conceptId, conceptName, activation, value } = before[rank];
  const listed =
    terms.find((term) => term.conceptId === open) ??
    terms.find((term) => columnsOf(term) && columnsOf(term) === columnsOf(before[rank]));
  if (listed && isRule) return { terms, open: listed.conceptId }; // a rule is read in its own order
  const held = listed ?? { conceptId, conceptName, activation, value, contribution: 0, isUnlisted: true };
  return { terms: terms.filter((term) => term !== held).toSpliced(rank, 0, held), open: held.conceptId };
}

function why(model, reply) {
  const { isRule, isValue } = reply.explanation;
  const [answer, label, against] = [reply.label, reply.explanation.label, reply.explanation.against].map((one) => className(model, one));
  if (isValue) return isRule ? "The rule that gives this value" : "Why this value";
  if (model.positive) return isRule ? `The rule that gives ${answer}` : `The evidence for and against ${label}`;
  if (against) return `Why ${label}, and not ${against}`;
  if (model.task === "multilabel" && !reply.labels.includes(reply.explanation.label)) return `Why not ${label}`;
  return isRule ? `The rule that gives ${label}` : `Why ${label}`;
}

// A number, or a decision between two classes, has only one sum to explain.
function subjectControl(model, reply, ask) {
  if (model.task === "classification") return !model.positive && comparison(model, reply, ask);
  const select = h(
    "select",
    { "data-key": "explained", value: reply.explanation.label, onchange: () => ask({ explained: select.value }) },
    options(reply.classes.map((one) => one.label)),
  );
  return reply.classes.length > 1 && h("label.control", {}, "Label", select);
}

function comparison(model, reply, ask) {
  const likeliestFirst = new Set([...reply.classes.map((c) => c.label), ...model.classes]);
  likeliestFirst.delete(reply.label);
  const select = h(
    "select",
    { "data-key": "against", value: reply.against, onchange: () => ask({ against: select.value }) },
    h("option", { value: "" }, "no other class"),
    options([...likeliestFirst], (label) => className(model, label)),
  );
  return h("label.control", {}, "Compare with", select);
}
