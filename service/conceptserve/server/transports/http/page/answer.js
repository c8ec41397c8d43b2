// The panel that asks the server about an input, and shows its answer.

import { correctedRow, counterfactual, namedConcepts, termControl } from "./corrections.js";
import { button, fill, h, modelLabelled, note, options, percent, plain, section } from "./dom.js";
import { gallery, looksLike, nearestText, readsLike } from "./exemplars.js";
import { excerpt, linkPassages, markedText } from "./texts.js";
import { inWords, reasons, thresholdOf, verdict } from "./verdict.js";
import { waterfall } from "./waterfall.js";

const TERMS = 6;
const TERMS_WITH_PASSAGES = 16;

export function answerPanel(model) {
  const status = h("p.unseen", { role: "status" });
  const body = h("div", { tabIndex: -1 }, note("Choose an input to see what the model makes of it."));
  const element = h("div.panel.answer", {}, status, body);
  let question; // the latest request
  let reply; // the latest reply, with its request
  let open; // the concept whose details are expanded
  // A named concept's passage comes with its terms, so more of them are asked for.
  const firstTerms = model.text && model.namedConcepts.length ? TERMS_WITH_PASSAGES : TERMS;
  if (model.text) linkPassages(element);

  async function ask(changes) {
    const asked = (question = { ...question, ...changes });
    element.ariaBusy = "true";
    let failure;
    const answer = await model.predict(request(model, asked)).catch((error) => (failure = error));
    if (asked !== question) return; // a newer request has replaced it
    element.ariaBusy = "false";
    if (!failure) reply = { ...answer, ...asked };
    else if (reply?.input === asked.input) question = reply.question; // keep the last good answer
    else reply = undefined;
    if (!failure) reply.question = asked;
    status.textContent = failure ? "" : inWords(model, reply);
    show(failure);
    body.querySelector("[role=alert]")?.scrollIntoView({ block: "nearest" });
  }

  // A correction may change the label, so it clears the comparison.
  // Of several labels, the one that is explained stays the same.
  function correct(added) {
    const entries = added.map((one) => [one.intervention.conceptName, one]);
    const explained = model.task === "multilabel" ? reply.explanation.label : "";
    ask({ corrections: new Map([...question.corrections, ...entries]), against: "", explained });
  }

  function undo(name) {
    const kept = [...question.corrections].filter(([key]) => name !== undefined && key !== name);
    ask({ corrections: new Map(kept), against: "" });
  }

  function show(failure) {
    const problem = failure && h("p.alert", { role: "alert" }, failure.message);
    if (!reply) return fill(body, problem);
    const { explanation, topK, input } = reply;
    const patches = explanation.terms.filter((term) => term.box);
    const phrases = explanation.terms.filter((term) => term.span && model.concepts[term.conceptId].measure === "similarity");
    const neighboured = model.text ? explanation.terms.filter((term) => term.nearestExemplar !== undefined) : [];
    const toggle = (id) => {
      open = open === id ? undefined : id;
      show();
    };
    const details = (term) => [
      term.span && h("p", {}, h("span.note", {}, "In this text: "), excerpt({ text: input.text, span: term.span })),
      termControl(model, term, reply, correct),
      termExamples(model, term, reply),
    ];
    const threshold = model.positive ? reply.threshold : thresholdOf(model, explanation.label);
    const pictured = model.image && !patches.length ? explanation.terms.slice(0, 3) : [];
    fill(
      body,
      problem,
      verdict(model, reply),
      corrected(reply, undo),
      reasons(reply),
      h(
        "section",
        {},
        h("div.heading", {}, h("h3", {}, why(model, reply)), subjectControl(model, reply, ask)),
        model.text && markedText(input.text, explanation.terms, { open, toggle }),
        waterfall(explanation, { open, toggle, details, threshold }),
        h(
          "div.heading",
          {},
          note("These are the model’s own terms, and they add up to its score."),
          explanation.remainder !== 0 && button("more", "More terms", () => ask({ topK: topK + 10 })),
        ),
      ),
      patches.length > 0 && section("This looks like that", looksLike(model, input, patches)),
      phrases.length > 0 && section("This phrase is like that phrase", readsLike(model, input, phrases)),
      neighboured.length > 0 && section("The nearest example", neighboured.map((term) => nearestText(model, term))),
      namedConcepts(model, reply, correct),
      reply.counterfactual && counterfactual(reply.counterfactual, correct),
      pictured.length > 0 && section("Examples of the largest terms", pictured.map((term) => examples(model, term, reply))),
    );
  }

  return {
    element,
    async explain(input, byUser) {
      open = undefined;
      await ask({ input, corrections: new Map(), against: "", explained: "", topK: firstTerms });
      // On a narrow screen the answer lies below the input.
      const isBelow = element.getBoundingClientRect().top > innerHeight / 2;
      if (byUser && isBelow) element.scrollIntoView();
    },
  };
}

const request = (model, { input, topK, against, explained, corrections }) => ({
  input: input.file ? { image: input.image } : input,
  options: {
    topK,
    against,
    label: explained,
    counterfactual: model.task !== "regression",
    suggestions: model.namedConcepts.length,
  },
  interventions: [...corrections.values()].map((one) => one.intervention),
});

function corrected({ original, corrections, interval }, undo) {
  if (!original) return null;
  const chips = [...corrections].map(([name, { text }]) => {
    const chip = button(`undo ${name}`, `${name}: ${text} ✕`, () => undo(name), ".chip");
    chip.ariaLabel = `Undo ${name}: ${text}`;
    return chip;
  });
  const size = interval ? plain(original.logit) : percent(original.probability);
  return h(
    "div.corrected",
    {},
    h("p", {}, "Without your corrections: ", h("b", {}, original.label), ` ${size}`),
    chips,
    button("undo", "Undo all", () => undo()),
  );
}

function why(model, { label: answer, labels, explanation: { label, against, isRule, isValue } }) {
  if (isValue) return isRule ? "The rule that gives this value" : "Why this value";
  if (model.positive) return isRule ? `The rule that gives ${answer}` : `The evidence for and against ${label}`;
  if (against) return `Why ${label}, and not ${against}`;
  if (model.task === "multilabel" && !labels.includes(label)) return `Why not ${label}`;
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
    options([...likeliestFirst]),
  );
  return h("label.control", {}, "Compare with", select);
}

const examples = (model, term, reply) => [
  h("h4", {}, term.conceptName, " ", h("span.value", {}, term.value), modelLabelled(term)),
  termExamples(model, term, reply),
];

const termExamples = (model, term, reply) =>
  gallery(model, term.conceptId, {
    nearest: term.nearestExemplar,
    label: reply.explanation.label,
    row: correctedRow(reply),
    isBelowTypical: term.activation < 0,
  });
