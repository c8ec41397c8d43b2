// Routing by URL to a model and view, and following what the server serves.

import { answerPanel } from "./answer.js";
import { listModels, openModel, token } from "./api.js";
import { conceptBrowser } from "./concepts.js";
import { $, fill, h, note } from "./dom.js";
import { link, showFacts, showHeader } from "./header.js";
import { inputPanel } from "./inputs.js";
import { announce, changes, showProblem } from "./news.js";
import { tokenForm } from "./token.js";

const CHECK_SECONDS = 5;
let models; // as the server last listed them
let current; // the open model: how it was `listed`, its `opening`, and the views that have been built
let wasLost = false; // whether the latest check failed
let [checksBegun, latestEnded] = [0, 0]; // checks overlap, and one that ends after a later one is ignored

const isSame = (a, b) => a.name === b.name && a.version === b.version && a.sha256 === b.sha256;

// Asks what the server has now, and shows that. It never throws.
async function check() {
  const [number, sentToken] = [++checksBegun, token()];
  try {
    const latest = await listModels().finally(() => (latestEnded = Math.max(latestEnded, number)));
    if (number < latestEnded) return;
    if (models) announce(changes(models, latest, current?.listed.name));
    models = latest;
    await navigate();
    showProblem();
    if (wasLost) for (const retry of $("#view").querySelectorAll(".retry")) retry.onclick();
    wasLost = false;
  } catch (error) {
    if (number === latestEnded && sentToken === token()) report(error);
  }
}

function report(error) {
  wasLost = true;
  if (error.status !== 401) return showProblem(error.message, check);
  showProblem(token() && "The server doesn’t know that token. Enter a current one.");
  if ($(".token")) return;
  fill($("#view"), tokenForm(check));
  $(".token input").focus();
}

function destination() {
  const address = new URLSearchParams(location.hash.slice(1));
  return { name: address.get("model"), view: address.get("view") === "concepts" ? "concepts" : "try" };
}

async function navigate() {
  const { name, view } = destination();
  const listed = models.find((one) => one.name === name) ?? models[0];
  if (name !== listed.name) {
    if (name) announce([`This server has no model “${name}”, so this page opened ${listed.name}.`]);
    history.replaceState(null, "", link(listed.name, view));
  }
  showHeader(models, listed, view);
  if (!current || !isSame(current.listed, listed)) open(listed);
  const own = current;
  const model = await own.opening;
  if (own !== current || view !== destination().view) return;
  showFacts(model, listed.hasCard);
  own[view] ??= view === "try" ? tryView(model) : conceptBrowser(model);
  if (!own[view].isConnected) fill($("#view"), own[view]);
}

// The earlier model goes at once, so that it never answers under another's name.
function open(listed) {
  const isStillServed = () => check().then(() => models.some((one) => isSame(one, listed)));
  const own = (current = { listed, opening: openModel(listed, isStillServed) });
  own.opening.catch(() => own === current && (current = undefined)); // so that it is opened again
  showFacts();
  fill($("#view"), note(`Opening ${listed.name}…`));
}

function tryView(model) {
  const answer = answerPanel(model);
  return h("div.trial", {}, inputPanel(model, answer), answer.element);
}

async function watch() {
  if (!models || !document.hidden) await check();
  setTimeout(watch, 1000 * (models ? CHECK_SECONDS : 1)); // at first, it may be loading its models
}

addEventListener("hashchange", () => models && navigate().catch(report));
addEventListener("focus", check);
watch();
