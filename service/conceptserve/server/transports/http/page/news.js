// Messages about the server, which stay at the foot of the window.

import { $, button, fill, h } from "./dom.js";

const MOST_NEWS = 3;

// Without a message, it clears the problem.
export function showProblem(message, retry) {
  if (($("#problem span")?.textContent ?? "") === (message || "")) return; // or it is read out again
  fill($("#problem"), message && [h("span", {}, message), retry && button("check", "Try again", retry)]);
}

// Adds sentences to the notice. They stay until it is dismissed, so each tells of a past event.
export function announce(sentences) {
  if (!sentences.length) return;
  const notice = $("#notice");
  const lines = [...notice.querySelectorAll("p"), ...sentences.map((sentence) => h("p", {}, sentence))];
  fill(notice, h("div", {}, lines.slice(-MOST_NEWS)), button("dismiss", "Dismiss", () => fill(notice)));
}

// What differs between two lists of the server's models. `open` names the one that is shown.
export function changes(before, after, open) {
  const lacking = (these, those) => these.map((one) => one.name).filter((name) => !those.some((one) => one.name === name));
  const [added, removed] = [lacking(after, before), lacking(before, after).filter((name) => name !== open)];
  const [was, now] = [before, after].map((models) => models.find((one) => one.name === open));
  return [
    removed.length > 0 && `No longer served: ${removed.join(", ")}.`,
    added.length > 0 && `Now served: ${added.join(", ")}.`,
    was && now && versionChange(was, now),
  ].filter(Boolean);
}

function versionChange(was, { name, version, versions, sha256 }) {
  if (version < was.version) return `${name} went back from version ${was.version} to ${version}, and this page followed.`;
  if (version > was.version) return `${name} moved from version ${was.version} to ${version}, and this page followed.`;
  if (sha256 !== was.sha256) return `Version ${version} of ${name} was replaced, and this page opened the new one.`;
  const added = versions.findLast((one) => !was.versions.includes(one));
  return added && `Version ${added} of ${name} was added, but version ${version} stayed the default.`;
}
