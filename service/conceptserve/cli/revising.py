"""conceptserve enroll, rename, disable and revise: changes to a bundle, each as its next version"""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conceptserve.cli.table_options import Columns, DecimalMark, Sheet, Text, hints_from
from conceptserve.cli.training import AsJson, BundlePlace, Data, needing_the_train_extra
from conceptserve.display.score_text import headline_scores, score_text
from conceptserve.errors import InvalidInputError
from conceptserve.stores.copies import local_copy
from conceptserve.stores.destinations import revising

if TYPE_CHECKING:
    from conceptserve_training.revise.name_suggestions import NameSuggestions
    from conceptserve_training.revise.unlearning import Revision

Out = Annotated[
    str | None,
    typer.Option(metavar="PATH|URL", help="Write to OUT/NAME/VERSION, not beside the bundle."),
]


def enroll(
    bundle: Annotated[str, typer.Argument(help="A protonet's bundle, or its model's folder.")],
    label: Annotated[str, typer.Argument(metavar="CLASS", help="The new class's name.")],
    examples: Annotated[
        list[str],
        typer.Argument(
            help="A few images of it, or their folder. For a text model: sentences, a table, or "
            ".txt files."
        ),
    ],
    text: Text = None,
    out: Out = None,
    exemplars: Annotated[bool, typer.Option(help="Keep up to five of them as exemplars.")] = True,
    as_json: AsJson = False,
) -> None:
    """Add a class to a protonet from a few images or texts.

    This writes the model's next version, and needs no training.

    \b
    Examples:
      conceptserve enroll exported/flowers orchid photos/orchid/
      conceptserve enroll exported/tickets moving "I have moved" "Please change my address"
    """
    with needing_the_train_extra():
        from conceptserve_training.revise import enrolment
    with revising(bundle, out) as (old, folder, destination):
        result = enrolment.enroll(old, label, examples, folder, exemplars, text)
        new = destination.deliver(result.bundle)
    if as_json:
        _report_json(result, bundle=new)
        return
    count = f"{result.texts} texts" if result.texts else f"{result.images} images"
    typer.echo(f"Wrote {new}, with {result.label!r} from {count}.")
    if result.recognised is not None:
        typer.echo(f"  With leave-one-out, {result.recognised} of them are recognised.")
    typer.echo(f"  The class most like it is {result.nearest_class!r}.")


def rename(
    bundle: BundlePlace,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="OLD NEW...",
            help="Pairs of a name or id, and its new name. With --suggest, the concepts to "
            "suggest names for; by default, all.",
        ),
    ] = None,
    suggest: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Phrases, one on each line. A pretrained model picks those that fit each "
            "concept's exemplars.",
        ),
    ] = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Take the best suggestions, marked as model-labelled.")
    ] = False,
    labeller: Annotated[
        str | None, typer.Option(help="The image-text model that suggests: a name or a folder.")
    ] = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Rename a model's concepts.

    This writes the model's next version, whose predictions are the same.

    \b
    Examples:
      conceptserve rename exported/flowers "daisy #1" "white petals" 7 "yellow centre"
      conceptserve rename exported/flowers --suggest phrases.txt
    """
    from conceptserve_training.revise import renaming

    names = names or []
    if suggest:
        with needing_the_train_extra():
            from conceptserve_training.revise.name_suggestions import suggest_names

            if apply:
                with revising(bundle, out) as (old, folder, destination):
                    found = suggest_names(old, suggest, names, labeller, apply, folder)
                    new = found.bundle and destination.deliver(found.bundle)
            else:  # this writes nothing, so it needs no right to write
                with local_copy(bundle) as old:
                    found, new = suggest_names(old, suggest, names, labeller), None
        if as_json:
            _report_json(found, bundle=new)
        else:
            _report_suggestions(found, new)
        return
    if apply or labeller:
        flag = "--apply" if apply else "--labeller"
        raise InvalidInputError(f"got {flag} without --suggest; expected --suggest FILE as well")
    if len(names) % 2 or not names:
        raise InvalidInputError(
            f"got {len(names)} names; expected pairs of OLD NEW, with quotes around any spaces"
        )
    pairs = list(zip(names[::2], names[1::2], strict=True))
    with revising(bundle, out) as (old, folder, destination):
        path = destination.deliver(renaming.rename(old, pairs, folder))
    typer.echo(json.dumps({"bundle": str(path)}) if as_json else f"Wrote {path}.")


def _report_json(result: Any, **fields: object) -> None:
    typer.echo(json.dumps(dataclasses.asdict(result) | fields, default=str))


def _report_suggestions(found: "NameSuggestions", new: Path | str | None) -> None:
    typer.echo(f"Model-labelled suggestions from {found.labeller}, with their similarities:")
    for one in found.suggestions:
        phrases = "; ".join(f"{phrase} ({score:.3f})" for phrase, score in one.phrases.items())
        typer.echo(f"  {one.id:>3}  {one.name}: {phrases}")
    typer.echo("A phrase is suggested even if none fits, so check each against the exemplars.")
    if new:
        typer.echo(f"Wrote {new}, where these names are marked as model-labelled.")
    else:
        typer.echo("Nothing was renamed. To take the first phrase for each, add --apply.")


def disable(
    bundle: BundlePlace,
    data: Data,
    concepts: Annotated[list[str], typer.Argument(help="Names or ids, or a group's name.")],
    columns: Columns = None,
    decimal: DecimalMark = None,
    sheet: Sheet = None,
    text: Text = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Remove concepts from a model's decisions.

    This fits the head again on DATA, and writes the model's next version. For a prototype on a tag
    or another shortcut, use `revise`.

    \b
    Example:
      conceptserve disable exported/flowers photos/ "roses #2" "roses #5"
    """
    with needing_the_train_extra():
        from conceptserve_training.revise import disabling
    hints = hints_from(columns, decimal, sheet, text)
    with revising(bundle, out) as (old, folder, destination):
        result = disabling.disable(old, data, concepts, folder, hints)
        new = destination.deliver(result.bundle)
    if as_json:
        target = result.target.model_dump(include={"task", "positive", "thresholds", "interval"})
        _report_json(result, bundle=new, target=target)
        return
    typer.echo(f"Wrote {new}, without {', '.join(map(repr, result.concepts))}.")
    for split, after in result.scores.items():
        before = result.scores_before[split]
        for key in headline_scores(result.target, after):
            if None not in (after[key], before[key]):
                was = score_text(key, before[key], named=False)
                typer.echo(f"  {split:<4} {score_text(key, after[key])}, from {was}")
    if result.target.positive:
        typer.echo(f"  The threshold is now {result.target.thresholds[0]:g}.")


def revise(
    bundle: BundlePlace,
    data: Data,
    prototype: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A prototype on the mark, by name or id. Repeatable."),
    ] = None,
    region: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE:X,Y,W,H", help="The mark's box in a picture, in pixels. Repeatable."
        ),
    ] = None,
    example: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="A picture with the mark, or a folder of them. Give three or more."
        ),
    ] = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Make a protopnet ignore a mark, such as a tag or a ruler.

    This hides the mark from every prototype, replaces those that lay on it, fits the head again on
    DATA, and writes the model's next version.

    \b
    Examples:
      conceptserve revise exported/flowers photos/ --prototype "roses #2"
      conceptserve revise exported/flowers photos/ --region photos/roses/7.jpg:10,215,42,32
    """
    with needing_the_train_extra():
        from conceptserve_training.revise import unlearning
    with revising(bundle, out) as (old, folder, destination):
        result = unlearning.revise(old, data, prototype or (), region or (), example or (), folder)
        new = destination.deliver(result.bundle)
    marks = [str(m).replace(str(result.bundle), str(new)) if m else None for m in result.marks]
    if as_json:
        target = result.target.model_dump(include={"task", "positive", "thresholds"})
        _report_json(result, bundle=new, marks=marks, target=target)
    else:
        _report_revision(result, new, marks)


def _report_revision(result: "Revision", new: Path | str, marks: list[str | None]) -> None:
    typer.echo(f"Wrote {new}.")
    for picture in filter(None, marks):
        typer.echo(f"  It ignores the mark in {picture}. Check that this is what you meant.")
    found = [f"{n} of {total} {name!r}" for name, (n, total) in result.found_in.items() if n]
    typer.echo(f"  Training pictures with the mark: {', '.join(found) or 'none'}.")
    for title, names in (("Disabled", result.disabled), ("Added", result.added)):
        if names:
            typer.echo(f"  {title}: {', '.join(map(repr, names))}.")
    for split, effects in result.effects.items():
        typer.echo(f"  {split:<40} pictures  before   after")
        for title, count in {
            "right, with the mark": effects.right_with_mark,
            "right, without it": effects.right_without_mark,
            "right, with it pasted on other classes": effects.right_when_pasted,
            "misled by pasting it": effects.misled_when_pasted,
        }.items():
            if total := count.pictures:
                shares = f"{count.before / total:>7.1%} {count.after / total:>7.1%}"
                typer.echo(f"    {title:<38} {total:>8} {shares}")
    if result.target.positive:
        typer.echo(f"  The threshold is now {result.target.thresholds[0]:g}.")
    for warning in result.warnings:
        typer.echo(f"Warning: {warning}", err=True)
