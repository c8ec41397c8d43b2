"""A whole model: its concepts by importance, or its rules in order."""

from typing import TYPE_CHECKING, Any

from conceptserve.display.extras import library, new_axes
from conceptserve.display.steps import BLUE, amount, footnote, percent, starred
from conceptserve.errors import InvalidInputError
from conceptserve.results import Concept, ModelInfo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_SHOWN = 20  # concepts; a rule list is always whole


def in_order(model: ModelInfo) -> list[Concept]:
    if is_rule_list(model):
        return list(model.concepts)
    return sorted(model.concepts, key=lambda concept: -(concept.importance or 0))


def is_rule_list(model: ModelInfo) -> bool:
    return any(concept.rule for concept in model.concepts)


def what_it_predicts(model: ModelInfo) -> str:
    if model.positive:
        return f"predicts {model.positive} from a probability of {percent(model.thresholds[0])}"
    if not model.classes:  # as `list_models` gives it
        return model.task
    if model.task == "regression":
        return f"predicts {model.classes[0]}"
    return f"{len(model.classes)} {'labels' if model.thresholds else 'classes'}"


def concepts_frame(model: ModelInfo) -> Any:
    has_marks = any(one.model_labelled for one in model.concepts)
    rows = [
        {"name": one.name, "group": one.group, "importance": one.importance}
        | (vars(one.rule) if one.rule else {"disabled": one.disabled})
        | ({"model_labelled": one.model_labelled} if has_marks else {})
        for one in in_order(model)
    ]
    pandas = library("pandas")
    return pandas.DataFrame(rows, pandas.Index([one.id for one in in_order(model)], name="id"))


def plot_model(model: ModelInfo, ax: "Axes | None") -> "Axes":
    concepts = in_order(model)
    if rules := [concept.rule for concept in concepts if concept.rule]:
        sizes, notes = [float(rule.support) for rule in rules], [rule.outcome for rule in rules]
        meaning = "Training rows that the rule decides"
    elif concepts and concepts[0].importance is not None:
        concepts = concepts[:MOST_SHOWN]
        sizes = [concept.importance or 0 for concept in concepts]
        notes, meaning = list(map(amount, sizes)), "Importance (mean absolute contribution)"
    else:
        raise InvalidInputError(
            f"{model.name!r} has no importances; expected the result of get_model, for a model "
            "that stores them. Export an older model again"
        )
    if ax is None:
        widest = min(max(len(concept.name) for concept in concepts), 100)
        ax = new_axes(5.5 + 0.075 * widest, 1.2 + 0.3 * len(concepts))
    bars = ax.barh(range(len(sizes)), sizes, height=0.65, color=BLUE)
    ax.bar_label(bars, notes, padding=3, fontsize="small", parse_math=False)
    ax.set_yticks(range(len(sizes)), list(map(starred, concepts)), parse_math=False)
    ax.set(ylim=(len(sizes) - 0.5, -0.5), xlabel="\n".join([meaning, *footnote(concepts)]))
    ax.margins(x=0.25)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_title(f"{model.name}: {what_it_predicts(model)}", loc="left", parse_math=False)
    return ax
