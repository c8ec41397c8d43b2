"""A concept's shape as a table, a curve, bars or a heat map, with where the training data lies."""

from itertools import pairwise, product
from typing import TYPE_CHECKING, Any

import numpy as np

from conceptserve.display.extras import library, new_axes
from conceptserve.display.steps import BLUE, GREY, ORANGE, amount
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.results import Axis, Concept, Shape

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HISTOGRAM_BARS = 30
_MAX_CATEGORIES = 30  # the most common are drawn
_TICKS = 5


def shape_of(concept: Concept) -> Shape:
    if concept.shape is None:
        raise InvalidInputError(
            f"{concept.name!r} has no curve; expected a concept of a gam, from get_concept"
        )
    return concept.shape


def shape_frame(shape: Shape) -> Any:
    contributions = _arrays(shape)[0].reshape(len(shape.shares), -1)
    pandas, names = library("pandas"), [axis.column for axis in shape.axes]
    bins = list(product(*map(_bin_names, shape.axes)))
    index = pandas.MultiIndex.from_tuples(bins, names=names)
    return pandas.DataFrame(
        np.column_stack([contributions, shape.shares]),
        index if len(names) > 1 else index.get_level_values(0),
        [*shape.scores, "share"],
    )


def figure_size(shape: Shape) -> tuple[float, float]:
    """In inches."""
    first, *others = shape.axes
    if others or first.edges:
        return 5.6, 4.0 if others else 3.2
    rows = min(len(first.levels), _MAX_CATEGORIES)
    return 5.6, max(1.1 + 0.16 * rows * (1 + min(len(shape.scores), 3)), 2.0)


def plot_shape(shape: Shape, ax: "Axes | None", score: str | None = None) -> "Axes":
    """A heat map shows one score, by default the first. The other plots show all by default."""
    (contributions, shares), names = _arrays(shape), shape.scores
    if score is not None:
        chosen = _find_score(names, score)
        contributions, names = contributions[..., [chosen]], (names[chosen],)
    if ax is None:
        ax = new_axes(*figure_size(shape))
    if len(shape.axes) == 2:
        _heat_map(ax, shape, contributions[..., 0], shares, names[0])
        return ax
    (axis,), colours = (
        shape.axes,
        [BLUE] if len(names) == 1 else [f"C{i}" for i in range(len(names))],
    )
    drawn = (_curves if axis.edges else _bars)(ax, axis, contributions, shares, colours)
    meaning = f"Added to {names[0]}" if len(names) == 1 else "Contribution"
    ax.set_xlabel(axis.column if axis.edges else meaning, parse_math=False)
    ax.set_ylabel(meaning if axis.edges else axis.column, parse_math=False)
    if len(names) > 1:
        # It stands beside the plot, since several curves leave no corner free.
        legend = ax.legend(
            drawn, names, frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1)
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _find_score(names: tuple[str, ...], wanted: str) -> int:
    """By its whole name, or by its class."""
    for index, name in enumerate(names):
        if wanted in (name, name.partition(" of ")[2]):
            return index
    raise InvalidInputError(f"score: got {quoted(wanted)}; expected one of {listed(names, wanted)}")


def _arrays(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    size = [_ranges(axis) + len(axis.levels) for axis in shape.axes]
    return np.reshape(shape.contributions, (*size, -1)), np.reshape(shape.shares, size)


def _ranges(axis: Axis) -> int:
    return max(len(axis.edges) - 1, 0)


def _bin_names(axis: Axis) -> list[str]:
    cuts = (axis.labels or [f"{edge:.7g}" for edge in axis.edges])[1:-1]
    if not cuts:
        return ["any number"] * _ranges(axis) + list(axis.levels)
    between = (f"{low} to under {high}" for low, high in pairwise(cuts))
    return [f"under {cuts[0]}", *between, f"{cuts[-1]} or more", *axis.levels]


def _curves(
    ax: "Axes", axis: Axis, contributions: np.ndarray, shares: np.ndarray, colours: list[str]
) -> list[Any]:
    """The levels stand to the right of the numbers, and a histogram lies below both."""
    edges, count = np.array(axis.edges), _ranges(axis)
    span = np.ptp(edges) or 1
    places = edges[-1] + span * 0.16 * np.arange(1, len(axis.levels) + 1)
    lines = []
    for values, colour in zip(contributions.T, colours, strict=True):
        steps = np.append(values[:count], values[count - 1])
        lines += ax.step(edges, steps, where="post", color=colour, linewidth=1.5)
        ax.plot(places, values[count:], "o", color=colour)
    ax.axhline(0, color=GREY, linewidth=0.6, zorder=0)

    bars, heights = edges, shares[:count]
    if count > _HISTOGRAM_BARS:
        bars = np.linspace(edges[0], edges[-1], _HISTOGRAM_BARS + 1)
        totals = np.interp(bars[1:], edges, np.append(0, heights.cumsum()))
        heights = np.diff(totals, prepend=0)
    scale = 0.18 / max(heights.max(), *shares[count:], 1e-12)
    style: dict[str, Any] = {"color": GREY, "alpha": 0.35, "transform": ax.get_xaxis_transform()}
    ax.bar(bars[:-1], scale * heights, 0.92 * np.diff(bars), align="edge", **style)
    ax.bar(places, scale * shares[count:], span / _HISTOGRAM_BARS, **style)
    low, high = min(contributions.min(), 0), max(contributions.max(), 0)
    height = high - low or 1
    ax.set_ylim(low - 0.32 * height, high + 0.06 * height)

    if axis.labels:
        nearest = np.unique(edges.searchsorted(np.linspace(edges[0], edges[-1], 4)[:-1]))
        ticks, texts = edges[nearest].tolist(), [axis.labels[index] for index in nearest]
    else:
        found = library("matplotlib.ticker").MaxNLocator(_TICKS).tick_values(edges[0], edges[-1])
        ticks = [tick for tick in found if edges[0] <= tick <= edges[-1]]
        texts = [amount(tick) if span > 0.1 * abs(tick) else f"{tick:.7g}" for tick in ticks]
    ax.set_xticks([*ticks, *places], [*texts, *axis.levels], parse_math=False)
    return lines


def _bars(
    ax: "Axes", axis: Axis, contributions: np.ndarray, shares: np.ndarray, colours: list[str]
) -> list[Any]:
    shown = np.sort((-shares).argsort(kind="stable")[:_MAX_CATEGORIES])
    places, height, drawn = np.arange(len(shown)), 0.7 / len(colours), []
    for index, (values, colour) in enumerate(zip(contributions[shown].T, colours, strict=True)):
        own = [colour if value >= 0 or len(colours) > 1 else ORANGE for value in values]
        drawn.append(ax.barh(places - 0.35 + (index + 0.5) * height, values, height, color=own))
    ax.axvline(0, color=GREY, linewidth=0.6, zorder=0)
    names = [f"{axis.levels[index]} ({shares[index]:.1%})" for index in shown]
    ax.set_yticks(places, names, parse_math=False)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    if hidden := len(shares) - len(shown):
        ax.set_title(f"Without {hidden} rarer categories", loc="right", fontsize="small")
    return drawn


def _heat_map(ax: "Axes", shape: Shape, values: np.ndarray, shares: np.ndarray, name: str) -> None:
    """Every bin is equally wide, so that a long tail doesn't hide the rest. Dots are the data."""
    scheme = library("matplotlib.colors").LinearSegmentedColormap
    colours, limit = scheme.from_list("", [ORANGE, "white", BLUE]), np.abs(values).max() or 1
    across, up = map(_cell_edges, shape.axes)
    mesh = ax.pcolormesh(across, up, values.T, cmap=colours, vmin=-limit, vmax=limit)
    mesh.set_rasterized(True)
    x, y = shares.nonzero()
    xs, ys = ((edges[i] + edges[i + 1]) / 2 for edges, i in ((across, x), (up, y)))
    sizes = min(60, 12_000 / shares.size) * shares[x, y] / shares.max()
    ax.scatter(xs, ys, s=sizes, c="black", alpha=0.45, linewidths=0, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax).set_label(f"Added to {name}", parse_math=False)
    for side, axis, edges in zip((ax.xaxis, ax.yaxis), shape.axes, (across, up), strict=True):
        count, step = _ranges(axis), len(axis.levels) // 20 + 1
        picks = np.unique(np.linspace(0, count, _TICKS + 1).round().astype(int))[: 6 * bool(count)]
        picks = picks[:-1] if axis.levels else picks  # the last would run into the first level
        texts = [axis.labels[i] if axis.labels else amount(axis.edges[i]) for i in picks]
        levels = (edges[count:-1] + edges[count + 1 :]) / 2
        side.set_ticks(
            [*edges[picks], *levels[::step]], [*texts, *axis.levels[::step]], parse_math=False
        )
        side.set_label_text(axis.column, parse_math=False)
    if len(shape.axes[0].levels) > 3:
        ax.tick_params("x", labelrotation=90)


def _cell_edges(axis: Axis) -> np.ndarray:
    """A level is wider than a range, so that its name has room."""
    count = _ranges(axis)
    return np.cumsum([0, *[1] * count, *[max(count / 8, 1)] * len(axis.levels)])
