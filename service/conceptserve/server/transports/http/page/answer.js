// The panel that asks the server about an input, and shows its answer.

import { counterfactual, namedConcepts } from "./corrections.js";
import { failure, fill, h, note } from "./dom.js";
import { comparisons, largestExamples } from "./exemplars.js";
import { steadily } from "./steady.js";
import { holding, sumSection } from "./sum.js";
import { linkPassages } from "./texts.js";
import { inWords, reasons, summary } from "./verdict.js";
import { inPageTerms } from "./wording.js";

const TERMS = 6;
const TERMS_WITH_PASSAGES = 16;

export function answerPanel(model) {
  const [status, body] = [h("p.unseen", { role: "status" }), h("div", { tabIndex: -1 })];
  const element = h("div.panel.answer", {}, status, body);
  let question; // the latest request
  let reply; // the latest reply, with its request
  let terms; // its terms, in the order that they are shown
  let open; // the id of the concept whose details are expanded
  // A named concept's passage comes with its terms, so more of them are asked for.
  const firstTerms = model.text && model.namedConcepts.length ? TERMS_WITH_PASSAGES : TERMS;
  if (model.text) linkPassages(element);

  async function ask(changes) {
    const asked = (question = { ...question, ...changes });
    element.ariaBusy = "true";
    let error;
    const answer = await model.predict(request(model, asked)).catch((caught) => (error = caught));
    if (asked !== question) return; // a newer request has replaced it
    element.ariaBusy = "false";
    const isSameInput = reply?.input === asked.input;
    const isCorrection = isSameInput && reply.corrections !== asked.corrections;
    if (!error) {
      reply = { ...answer, ...asked, question: asked };
      ({ terms, open } = isCorrection ? holding(model, open, terms, reply.explanation) : { terms: reply.explanation.terms, open });
    } else if (isSameInput) question = reply.question; // keep the last good answer
    else reply = undefined;
    status.textContent = error ? "" : inWords(model, reply);
    show(error && failure(error, () => ask(asked), inPageTerms(model, error.message, asked.input)), isCorrection);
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

  function toggle(id) {
    open = open === id ? undefined : id;
    show();
  }

  function show(problem, isCorrection) {
    if (!reply) return fill(body, problem ?? note("Choose an input to see what the model makes of it."));
    const pinned = h("div.summary", {}, problem, summary(model, reply, undo));
    const rest = h(
      "div.reasoning",
      {},
      reasons(model, reply),
      sumSection(model, reply, { terms, open, toggle, correct, ask }),
      comparisons(model, reply),
      namedConcepts(model, reply, correct),
      reply.counterfactual && counterfactual(model, reply.counterfactual, correct),
      largestExamples(model, reply),
    );
    const draw = () => {
      fill(body, pinned, rest);
      rest.style.setProperty("--pinned", `${pinned.offsetHeight}px`);
    };
    steadily(draw, isCorrection ? rest : undefined);
  }

  show();
  return {
    element,
    async explain(input, isDone) {
      open = undefined;
      await ask({ input, corrections: new Map(), against: "", explained: "", topK: firstTerms });
      // On a narrow screen the answer lies below the input.
      const isBelow = element.getBoundingClientRect().top > innerHeight / 2;
      if (isDone && isBelow) element.scrollIntoView();
    },
    clear() {
      question = reply = undefined;
      element.ariaBusy = "false";
      status.textContent = "";
      show();
    },
  };
}

const request = (model, { input: { image, text, row }, topK, against, explained, corrections }) => ({
  input: { image, text, row },
  options: {
    topK,
    against,
    label: explained,
    counterfactual: model.task !== "regression",
    suggestions: model.namedConcepts.length,
  },
  interventions: [...corrections.values()].map((one) => one.intervention),
});
