"""The card's plots, as SVG."""

import io
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Concatenate, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from conceptserve.display.curves import figure_size, plot_shape
from conceptserve.results import Shape
from conceptserve_training.audit.comparison import Comparison
from conceptserve_training.audit.named import Corrections
from conceptserve_training.audit.terms import TermsNeeded
from conceptserve_training.evaluation.curves import Epoch
from conceptserve_training.targets.classification import CalibrationBin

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


Options = ParamSpec("Options")


def _as_svg(draw: Callable[Concatenate[Axes, Options], None]) -> Callable[Options, bytes]:
    """Turns a function that draws on axes into one that returns the SVG file."""

    def svg(*args: Options.args, **kwargs: Options.kwargs) -> bytes:
        return _svg(lambda axes: draw(axes, *args, **kwargs), (4.6, 2.7))

    return svg


def _svg(draw: Callable[[Axes], object], size: tuple[float, float]) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, file = Figure(size, layout="constrained"), io.BytesIO()
        draw(figure.subplots())
        metadata = {"Date": None, "Creator": None}
        figure.savefig(file, format="svg", dpi=150, transparent=True, metadata=metadata)
    return file.getvalue()


def shape(drawn: Shape) -> bytes:
    """Its text stays text, since the browser has fonts for more of the users' languages."""
    width, height = figure_size(drawn)
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        return _svg(lambda axes: plot_shape(drawn, axes), (0.85 * width, 0.85 * height))


@_as_svg
def fit(axes: Axes, predicted: np.ndarray, observed: np.ndarray) -> None:
    """In bands of the predicted value, so that it shows no single example."""
    bands = np.array_split(predicted.argsort(), min(max(len(predicted) // 20, 1), 10))
    x, y = ([values[band].mean() for band in bands] for values in (predicted, observed))
    low, high = np.array([np.quantile(observed[band], [0.05, 0.95]) for band in bands]).T
    axes.axline((x[0], x[0]), slope=1, color=_GREY, linestyle="--", linewidth=1)
    axes.vlines(x, low, high, color=_BLUE, linewidth=1)
    axes.scatter(x, y, color=_BLUE)
    axes.set(title="Calibration (a line spans 90% of a band)")
    axes.set(xlabel="Predicted value", ylabel="True value")


@_as_svg
def calibration(axes: Axes, bins: list[CalibrationBin]) -> None:
    most = max(one.examples for one in bins)
    sizes = [12 + 150 * one.examples / most for one in bins]
    confidence, accuracy = [one.confidence for one in bins], [one.accuracy for one in bins]
    axes.plot([0, 1], [0, 1], color=_GREY, linestyle="--", linewidth=1)
    axes.scatter(confidence, accuracy, sizes, _BLUE, clip_on=False)
    axes.set(title="Calibration (a larger dot holds more examples)")
    axes.set(xlabel="Stated probability", ylabel="How often it came true")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


@_as_svg
def terms_needed(axes: Axes, needed: TermsNeeded) -> None:
    axes.bar(range(len(needed.histogram)), needed.histogram, color=_BLUE)
    axes.set(title="Terms that cover 90% of a decision", xlabel="Terms", ylabel="Examples")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


@_as_svg
def methods(axes: Axes, comparison: Comparison, figure: str, title: str) -> None:
    for name in reversed(METHOD_NAMES):
        if (value := getattr(comparison.methods.get(name), figure, None)) is not None:
            colour = _BLUE if name in ("terms", "relevances") else _GREY
            axes.bar_label(axes.barh(METHOD_NAMES[name], value, color=colour), fmt=" {:.2g} ")
    axes.set(title=title)
    axes.margins(x=0.15)


@_as_svg
def corrections(axes: Axes, curves: Corrections, name: str) -> None:
    axes.plot(curves.suggested, color=_BLUE, label="As suggested")
    axes.plot(curves.random, color=_GREY, linestyle="--", label="At random")
    axes.set(title=f"The {name} as concepts are corrected", xlabel="Concepts corrected")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)


@_as_svg
def learning(axes: Axes, curves: list[Epoch], figures: dict[str, str], title: str) -> None:
    """`figures` maps fields of an Epoch to their labels. Each stage gets a separate line."""
    starts = [index for index, one in enumerate(curves) if one.epoch == 1]
    for start, end in pairwise([*starts, len(curves)]):
        for (field, name), colour in zip(figures.items(), (_BLUE, _GREY), strict=False):
            values = [getattr(one, field) for one in curves[start:end]]
            label, marker = None if start else name, "." if len(curves) < 40 else None
            axes.plot(range(start + 1, end + 1), values, color=colour, marker=marker, label=label)
        if start:
            axes.axvline(start + 0.5, color=_GREY, linestyle=":", linewidth=1)
    axes.set(title=title, xlabel="Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(figures) > 1:
        axes.legend(frameon=False)
    else:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
