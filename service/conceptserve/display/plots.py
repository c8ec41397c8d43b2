"""A prediction drawn with matplotlib."""

from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np

from conceptserve.display.extras import library, new_axes
from conceptserve.display.photos import MARK
from conceptserve.display.steps import (
    UNFAMILIAR,
    alternatives,
    amount,
    footnote,
    headline,
    reason_lines,
    waterfall,
)
from conceptserve.errors import InvalidInputError
from conceptserve.inputs.colours import as_shown
from conceptserve.inputs.images import image_from_pixels, open_upright
from conceptserve.inputs.raw import Input, raw_input
from conceptserve.results import Prediction
from conceptserve.targets.classification import log_odds

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(prediction: Prediction, ax: "Axes | None", image: Input | None) -> "Axes":
    steps = waterfall(prediction.explanation, bool(prediction.positive))
    names = [f"{step.name}: {step.value}" if step.value else step.name for step in steps]
    if prediction.explanation.is_rule_list:  # a rule and its outcome are too long for one line
        names = [f"{fill(step.name, 70)}\n{fill(step.value, 70)}".strip() for step in steps]
    if ax is None:
        lines = [name.splitlines() or [""] for name in names]
        width = max(7, 4.5 + 0.075 * min(max(len(line) for own in lines for line in own), 100))
        row = 0.14 + 0.18 * max(map(len, lines))
        ax = new_axes(
            width + 3.5 * (image is not None),
            1.4 + row * len(steps) + 0.16 * len(prediction.reasons),
        )
    places = range(len(steps))
    bars = ax.barh(
        places,
        [step.amount for step in steps],
        left=[step.start for step in steps],
        height=0.65,
        color=[step.colour for step in steps],
    )
    for bar in bars:
        bar.sticky_edges.x[:] = []  # otherwise the margins stop at a bar's base
    ax.bar_label(bars, [_signed(step.amount) for step in steps], padding=3, fontsize="small")
    ax.vlines(
        [step.start + step.amount for step in steps[:-1]],
        *(places[:-1], places[1:]),
        colors="grey",
        linewidth=0.6,
        zorder=0,
    )
    ax.axvline(0, color="grey", linewidth=0.6, zorder=0)
    _mark_decision(ax, prediction, len(steps) - 1)
    if image is not None:
        for rank, term in enumerate(prediction.explanation.terms, start=1):
            names[rank] += f" [{rank}]" if term.box else ""
    # Two dollar signs in a name would otherwise start a formula.
    ax.set_yticks(places, names, parse_math=False)
    ax.set_ylim(len(steps) - (0 if prediction.interval else 0.5), -0.5)
    ax.margins(x=0.14)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_title(_title(prediction), loc="left", parse_math=False)
    below = footnote([*prediction.explanation.terms, *prediction.reasons])
    if prediction.reasons:
        below += ["Reasons:", *(fill(line, 70) for line in reason_lines(prediction))]
    if below:
        ax.set_xlabel("\n".join(below), loc="left", fontsize="small", parse_math=False)
    if image is not None:
        divider = library("mpl_toolkits.axes_grid1").make_axes_locatable(ax)
        _mark_patches(divider.append_axes("right", size="100%", pad=0.15), prediction, image)
    return ax


def _signed(number: float) -> str:
    return amount(number, "+") if abs(number) >= 100 else f"{number:+z.2f}"


def _title(prediction: Prediction) -> str:
    title = headline(prediction)
    if prediction.interval or prediction.positive:
        title += f" ({alternatives(prediction)})"
    lines = [title, UNFAMILIAR] if prediction.unfamiliar else [title]
    return "\n".join(fill(line, 50) for line in lines)


def _mark_decision(ax: "Axes", prediction: Prediction, total: int) -> None:
    """Draws the interval below the total's bar, or the threshold on the scale of the terms."""
    explanation, threshold = prediction.explanation, prediction.threshold
    if interval := prediction.interval:
        ax.plot([interval.low, interval.high], [total + 0.65] * 2, "|-", color="black", linewidth=1)
    elif threshold is not None:
        if prediction.positive:
            place = log_odds(threshold) * (1 if explanation.label == prediction.positive else -1)
        elif explanation.label == prediction.label and not explanation.against:
            place = log_odds(threshold)
        else:  # the reply has only the threshold of its first label
            return
        ax.axvline(place, color="black", linestyle="--", linewidth=0.8, label="threshold")
        ax.legend(frameon=False, fontsize="small")


def _mark_patches(ax: "Axes", prediction: Prediction, image: Input) -> None:
    from matplotlib.patches import Rectangle

    form, value = raw_input(image)
    if form == "pixels":
        data, shape = value
        pixels = np.frombuffer(data, np.uint8).reshape(shape)
        shown, size = as_shown(image_from_pixels(pixels)), (shape[1], shape[0])
    elif form == "image":
        shown, size = open_upright(value, at_least=800)
    else:
        raise InvalidInputError("image: got a row; expected the picture that was classified")
    ax.imshow(shown.convert("RGB"), extent=(0, size[0], size[1], 0))
    ax.set_axis_off()
    ranks: dict[tuple[float, float, float, float], list[str]] = {}
    for rank, term in enumerate(prediction.explanation.terms, start=1):
        if box := term.box:
            ranks.setdefault((box.x, box.y, box.width, box.height), []).append(str(rank))
    for (x, y, width, height), found in ranks.items():
        ax.add_patch(Rectangle((x, y), width, height, fill=False, color=MARK, linewidth=1.5))
        tag = {"facecolor": MARK, "linewidth": 0, "pad": 1}
        ax.text(x, y, ",".join(found), va="bottom", color="black", size=8, bbox=tag)
