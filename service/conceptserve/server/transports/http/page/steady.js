// Keeping the control that is in use where it is, while the page around it is drawn again.

// Safari and touch screens give no focus to a button or a slider, and it is followed by its focus.
const focus = ({ target }) => target.closest(":is(button, input, select)[data-key]")?.focus({ preventScroll: true });
addEventListener("change", focus, true);
addEventListener("click", (event) => event.detail && focus(event), true); // Enter in a form clicks too, with no detail

// Makes the `change`, and scrolls by as much as that moved the control. Where the page can't scroll
// so far, `slack`, which is an element around the control, grows to make up the rest.
export function steadily(change, slack) {
  const { key } = document.activeElement.dataset;
  const { top, bottom } = document.activeElement.getBoundingClientRect();
  change();
  const control = document.activeElement;
  if (!key || control.dataset.key !== key || bottom < 0 || top > innerHeight || control.closest(".summary, .input")) return;
  const shift = () => Math.round(control.getBoundingClientRect().top - top);
  if (shift()) scrollBy(0, shift());
  if (!slack?.contains(control)) return;
  if (shift() < -1) slack.style.paddingTop = `${-shift()}px`;
  if (shift() > 1) {
    slack.style.minHeight = `${innerHeight - slack.getBoundingClientRect().top + shift()}px`;
    scrollBy(0, shift());
  }
  control.scrollIntoView({ block: "nearest" }); // the pinned answer may have grown over it
}
