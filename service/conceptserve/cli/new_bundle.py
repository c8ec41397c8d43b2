"""The summary that `train` and `export` print about the bundle that they wrote."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from conceptserve.display.score_text import SCORE_NAMES, headline_scores, score_text
from conceptserve.errors import listed
from conceptserve.stores.address import address_of

if TYPE_CHECKING:
    from conceptserve.bundle.manifest import Manifest
    from conceptserve_training.evaluation.differences import Differences

_COMPARISONS = {
    "float32": "in float32",
    "baseline": "a black box",
    "probe": "a linear probe on the same features",
}
_AGREEMENTS = {
    "label_agreement": "of labels",
    "top_concept_agreement": "of top concepts",
    "top_five_agreement": "of the top five",
}
_ROUTINE = {*_AGREEMENTS, *SCORE_NAMES, "onnx_logit_difference", "temperature", "unfamiliar_share"}
_ROUTINE |= {"dropped_phrases", "mean_phrase_auc"}
_ROUTINE |= {f"{whose}_{score}" for whose in _COMPARISONS for score in SCORE_NAMES}


def report_bundle(place: Path | str, as_json: bool, compare_concepts: bool = True) -> None:
    """A run with --from has already said what became of the concepts."""
    from conceptserve.bundle.reading import open_bundle
    from conceptserve.stores.copies import local_copy
    from conceptserve_training.evaluation.differences import since_last_version

    with local_copy(place, earlier=1) as path:
        bundle = open_bundle(path)
        last = since_last_version(bundle)
    manifest, metrics = bundle.manifest, bundle.manifest.metrics
    in_use = sum(not concept.gone for concept in manifest.concepts)
    if as_json:
        header = {"bundle": str(place), "model": bundle.name, "version": bundle.version}
        body = {"concepts": in_use, "metrics": metrics}
        body["model_labelled"] = sum(concept.model_labelled for concept in manifest.concepts)
        typer.echo(json.dumps(header | body | {"previous": last and dataclasses.asdict(last)}))
        return
    typer.echo(f"\nWrote {place}, with {in_use} concepts. From the ONNX file:")
    counts = manifest.provenance.examples
    for split, count in {"cv": counts["train"] + counts["val"], **counts}.items():
        _report_split(split, count, manifest)
    if (target := manifest.target).positive is not None:
        (threshold,) = target.thresholds
        typer.echo(f"  It predicts {target.positive!r} from a probability of {threshold:.3g}.")
    if manifest.precision != "float32":
        shares = ", ".join(f"{metrics[key]:.1%} {words}" for key, words in _AGREEMENTS.items())
        typer.echo(f"  {manifest.precision} agrees with float32 on {shares}")
    _report_phrases(manifest)
    for key, value in metrics.items():
        bare = key.removeprefix("val_").removeprefix("test_").removeprefix("cv_")
        also_on_test = key.startswith("val_") and f"test_{bare}" in metrics
        if not ("/" in key or also_on_test or bare in _ROUTINE):
            typer.echo(f"  {key.replace('_', ' ')}: {value:.3g}")
    if last:
        _report_differences(last, metrics)
    if last and compare_concepts:
        _report_concepts(last)
    models = (address_of(place) or path).parent.parent
    typer.echo(f"Serve it with:  conceptserve serve {models}")


def _report_split(split: str, count: int, manifest: "Manifest") -> None:
    prefix = f"{split}_"
    own = {k.removeprefix(prefix): v for k, v in manifest.metrics.items() if k.startswith(prefix)}
    if not (names := headline_scores(manifest.target, own)):
        return
    comparisons = "; ".join(
        f"{words}: {score_text(name, own[f'{whose}_{name}'], named=name != names[0])}"
        for whose, words in _COMPARISONS.items()
        for name in SCORE_NAMES
        if f"{whose}_{name}" in own
    )
    first, *others = (score_text(name, own[name]) for name in names)
    where = f"on {count} examples" + ", cross-validated" * (split == "cv")
    typer.echo(f"  {split:<4} {first} {where}" + f" ({comparisons})" * bool(comparisons))
    if others:
        typer.echo(f"       {', '.join(others)}")


def _report_phrases(manifest: "Manifest") -> None:
    if not (count := sum(concept.model_labelled for concept in manifest.concepts)):
        return
    metrics, labeller = manifest.metrics, manifest.provenance.recipe.get("labeller")
    by = f" by {labeller}" if labeller else ""
    typer.echo(f"  The concepts are model-labelled{by}, so their names may be wrong.")
    fits = [key.partition("/")[2] for key in metrics if key.startswith("val_phrase_fit/")]
    if not fits:  # its concepts come from another model
        return
    if dropped := sorted(set(fits) - {concept.name for concept in manifest.concepts}):
        typer.echo(f"  Dropped {len(dropped)} of {len(fits)} phrases: {listed(dropped, limit=3)}.")
    split = next((name for name in ("test", "val") if f"{name}_mean_phrase_auc" in metrics), None)
    if split is None:
        typer.echo("  None could be checked against true labels, and accuracy doesn't check them.")
        return
    checked = sum(key.startswith(f"{split}_phrase_auc/") for key in metrics)
    typer.echo(
        f"  {checked} of {count} have true labels, with a mean {split} AUC of "
        f"{metrics[f'{split}_mean_phrase_auc']:.2f}. `conceptserve audit` gives each one's."
    )


def _report_differences(last: "Differences", metrics: dict[str, float]) -> None:
    other = "" if last.same_data else ", which had other data or splits"
    typer.echo(f"Compared with version {last.version}{other}:")
    for split, before in last.accuracy.items():
        if (now := metrics.get(f"{split}_accuracy")) is not None:
            typer.echo(
                f"  {split:<4} accuracy {100 * (now - before):+z.2f} points, from {before:.2%}"
            )
    for key, before in last.scores.items():
        if key in metrics:
            split, _, name = key.partition("_")
            score, earlier = score_text(name, metrics[key]), score_text(name, before, named=False)
            typer.echo(f"  {split:<4} {score}, from {earlier}")
    _report_names({"classes gained": last.classes_gained, "classes lost": last.classes_lost})


def _report_names(changes: dict[str, list[str] | None]) -> None:
    for kind, names in changes.items():
        if names:
            typer.echo(f"  {kind} ({len(names)}): {listed(names)}")


def _report_concepts(last: "Differences") -> None:
    _report_names({"concepts gained": last.concepts_gained, "concepts lost": last.concepts_lost})
    if last.concepts_gained is None:
        typer.echo("  its concepts are learned, so one of the same name may mean something else")
    elif not last.concepts_gained and not last.concepts_lost:
        typer.echo("  the same concepts")
