// Classes, concepts, terms and the server's messages in words. display/wording.py is its twin.

const PRESENCE = new Map([["yes", "present"], ["no", "absent"]]);

// "quality 6" for a class that is a number.
export const className = ({ classWord }, label) => (classWord && label ? `${classWord} ${label}` : label);

// The word before an example's label. A number that was to be predicted takes its column's name.
export const labelWord = ({ task, classes, classWord }) => (task === "regression" ? classes[0] : classWord);

export const exampleLabel = (model, label) => className({ classWord: labelWord(model) }, label);

// A column's title is the name of its concept, which may have been renamed.
export const titleOf = (model, name) => model.columns.find((column) => column.name === name)?.title ?? name;

// Its name, with the titles of the columns that the name is made of.
export function conceptTitle(model, { name, category, columns }) {
  const own = columns.map((index) => model.columns[index]);
  if (own.length === 2 && name === own.map((one) => one.name).join(" & ")) return own.map((one) => one.title).join(" & ");
  return own.length === 1 && name === `${own[0].name}=${category}` ? `${own[0].title}=${category}` : name;
}

// "cell size is big" for cell_size=big. Any other name has no statement.
export function statement(model, { name, group, category }, isAbsent) {
  const subject = titleOf(model, group).replaceAll("_", " ");
  const predicate = isAbsent ? `not ${category}`.replace(/^not not[ _]/i, "") : category;
  return name === `${group}=${category}` && `${subject} is ${predicate}`;
}

// The server says "yes" or "no" of a word, which beside it would read as more of the text.
export const valueInWords = (model, value) => (model.text && !model.namedConcepts.length && PRESENCE.get(value)) || value;

// What a term says of the input, such as "cell size is not big" and "97% likely".
export function worded(model, term) {
  const concept = model.concepts[term.conceptId];
  if (term.conceptName !== concept.name) return { name: term.conceptName, value: term.value }; // a reason in its owner's words
  const [, share, kind] = (concept.measure === "probability" && term.value.match(/^(\d+)% (likely|match)$/)) || [];
  const isAbsent = share ? share < 50 : Boolean(concept.category) && term.activation <= 0;
  // A match is not a probability, so it has no complement.
  const value = !(share && isAbsent) ? valueInWords(model, term.value) : kind === "likely" ? `${100 - share}% likely` : `only ${term.value}`;
  const sentence = statement(model, concept, isAbsent);
  if (!sentence) return { name: conceptTitle(model, concept) + (isAbsent ? ": absent" : ""), value, isAbsent };
  if (concept.columns.length) return { name: sentence, value: isAbsent ? `(it is ${value})` : "", isAbsent };
  return { name: sentence, value: concept.measure === "presence" ? "" : value, isAbsent };
}

// The server's messages name the fields of a request, which nobody here has seen.
export function inPageTerms(model, message, input) {
  const file = input.name ?? "The picture";
  const renamed = model.columns.filter(({ name, title }) => name !== title);
  return message
    .replace(/^input\.image: got (?:\d+ bytes that start with .*|an empty file)(?=; expected)/s, () => `${file} is not a picture`)
    .replace(/^input\.(image|text|row)(?=:)/, (_, kind) => (kind === "image" ? file : `The ${kind}`))
    .replace(/^interventions(\[\d+\])?(?=:)/, "The correction")
    .replace(/'([^']+)'/g, (quote, name) => `'${renamed.find((column) => column.name === name)?.title ?? name}'`);
}
