// The whole model at once: its rule list, or its most important concepts.

import { bar, fitAmounts, h, modelLabelled, note, plain } from "./dom.js";
import { conceptTitle } from "./wording.js";

const MOST = 12;

export const isRuleList = (model) => model.concepts.some((concept) => concept.rule);

// A rule list keeps its order, as does a model that stores no importances.
export const inOrder = (model) =>
  isRuleList(model) ? model.concepts : model.concepts.toSorted((a, b) => (b.importance ?? 0) - (a.importance ?? 0));

export function overview(model) {
  if (isRuleList(model)) return ruleList(model.concepts);
  const shown = inOrder(model).slice(0, MOST);
  const line = (concept) => {
    const name = h("span", {}, conceptTitle(model, concept), modelLabelled(concept));
    const { importance = 0 } = concept;
    return h("li", {}, name, bar(0, importance / shown[0].importance, "for"), h("span.amount", {}, plain(importance)));
  };
  return (
    shown[0].importance > 0 &&
    h(
      "div.panel.overview",
      {},
      h("h3", {}, "The most important concepts"),
      note("Importance is the mean size of a concept’s contribution over the training data."),
      fitAmounts(h("ol.bars", {}, shown.map(line))),
    )
  );
}

function ruleList(concepts) {
  const cells = (tag, scope, ...texts) => texts.map((text) => h(tag, { scope }, text));
  const line = ({ name, rule }) => h("tr", {}, cells("th", "row", name), cells("td", "", String(rule.support), rule.outcome));
  return h(
    "div.panel.overview",
    {},
    h("h3", {}, "The rules"),
    note("The first rule that holds decides."),
    h("table.rules", {}, h("tr", {}, cells("th", "col", "Rule", "Training rows", "Among them")), concepts.map(line)),
  );
}
