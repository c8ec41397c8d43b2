"""The card's plots, as SVG. None holds a name from the user's data."""

import io
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from conceptserve_training.audit.comparison import Comparison
from conceptserve_training.audit.named import Corrections
from conceptserve_training.audit.performance import CalibrationBin, TermsNeeded
from conceptserve_training.curves import Epoch

METHOD_NAMES = {
    "terms": "The model's terms",
    "relevances": "Its relevances alone",
    "lime": "LIME",
    "kernel_shap": "KernelSHAP",
    "input_gradients": "Gradient × input",
    "integrated_gradients": "Integrated gradients",
}

_BLUE, _GREY = "#1f5fa8", "#9aa3ad"
_STYLE: dict[Any, object] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "svg.hashsalt": "card",  # or its ids would differ from run to run
}


def calibration(bins: list[CalibrationBin]) -> bytes:
    def draw(axes: Axes) -> None:
        most = max(one.examples for one in bins)
        axes.plot([0, 1], [0, 1], color=_GREY, linestyle="--", linewidth=1)
        axes.scatter(
            [one.confidence for one in bins],
            [one.accuracy for one in bins],
            [12 + 150 * one.examples / most for one in bins],
            _BLUE,
            clip_on=False,
        )
        axes.set(title="Calibration (a larger dot holds more examples)")
        axes.set(xlabel="Stated probability", ylabel="Accuracy")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))

    return _svg(draw)


def terms_needed(needed: TermsNeeded) -> bytes:
    def draw(axes: Axes) -> None:
        axes.bar(range(len(needed.histogram)), needed.histogram, color=_BLUE)
        axes.set(title="Terms that cover 90% of a decision", xlabel="Terms", ylabel="Examples")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    return _svg(draw)


def methods(comparison: Comparison, figure: str, title: str) -> bytes:
    def draw(axes: Axes) -> None:
        for name in reversed(METHOD_NAMES):
            if (value := getattr(comparison.methods.get(name), figure, None)) is not None:
                colour = _BLUE if name in ("terms", "relevances") else _GREY
                axes.bar_label(axes.barh(METHOD_NAMES[name], value, color=colour), fmt=" {:.2g} ")
        axes.set(title=title)
        axes.margins(x=0.15)

    return _svg(draw)


def corrections(curves: Corrections) -> bytes:
    def draw(axes: Axes) -> None:
        axes.plot(curves.suggested, color=_BLUE, label="As suggested")
        axes.plot(curves.random, color=_GREY, linestyle="--", label="At random")
        axes.set(title="Accuracy as concepts are corrected", xlabel="Concepts corrected")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False)

    return _svg(draw)


def learning(curves: list[Epoch], figures: dict[str, str], title: str) -> bytes:
    """`figures` are fields of an epoch, with their names. Each stage is a line of its own."""

    def draw(axes: Axes) -> None:
        starts = [index for index, one in enumerate(curves) if one.epoch == 1]
        for start, end in pairwise([*starts, len(curves)]):
            for (field, name), colour in zip(figures.items(), (_BLUE, _GREY), strict=False):
                values = [getattr(one, field) for one in curves[start:end]]
                label, marker = None if start else name, "." if len(curves) < 40 else None
                axes.plot(
                    range(start + 1, end + 1), values, color=colour, marker=marker, label=label
                )
            if start:
                axes.axvline(start + 0.5, color=_GREY, linestyle=":", linewidth=1)
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if len(figures) > 1:
            axes.legend(frameon=False)
        else:
            axes.yaxis.set_major_formatter(PercentFormatter(1))

    return _svg(draw)


def _svg(draw: Callable[[Axes], None]) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, file = Figure((4.6, 2.7), layout="constrained"), io.BytesIO()
        draw(figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
