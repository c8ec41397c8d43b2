"""Running a whole comparison, for `conceptserve compare`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import Manifest
from conceptserve.bundle.reading import Bundle, open_bundle
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.runtime.devices import DeviceChoice
from conceptserve.tables.table import NO_HINTS, Hints
from conceptserve_training.audit.requirements import Requirement, check
from conceptserve_training.comparing.alignment import align
from conceptserve_training.comparing.concepts import compare_concepts
from conceptserve_training.comparing.decisions import decide
from conceptserve_training.comparing.flips import FlipFinder
from conceptserve_training.comparing.metrics import Answers, compare_metrics
from conceptserve_training.comparing.pairing import pair_concepts
from conceptserve_training.comparing.report import Compared, Flip, Report
from conceptserve_training.comparing.rows import FEWEST, choose_rows, find_groups
from conceptserve_training.comparing.versions import Version
from conceptserve_training.data.dataset import Source
from conceptserve_training.evaluation.evaluating import read_source_for
from conceptserve_training.evaluation.outputs import max_examples_in_memory
from conceptserve_training.evaluation.own_splits import own_splits
from conceptserve_training.inputs.registry import input_kind

_NAMES = ("OLD", "NEW")


class Comparison(NamedTuple):
    report: Report
    every_flip: Callable[[], Iterator[Flip]]  # runs both versions again on the flipped examples


def compare(
    old: Path,
    new: Path,
    data: Path,
    *,
    split: str | None = None,
    group: str | None = None,
    tolerance: float | None = None,
    examples: int = 3,
    requirements: Sequence[Requirement] = (),
    device: DeviceChoice = "auto",
    hints: Hints = NO_HINTS,
) -> Comparison:
    bundles = [open_bundle(old), open_bundle(new)]
    manifests = [bundle.manifest for bundle in bundles]
    alignment, task = align(*manifests), manifests[1].target.task
    if tolerance is not None and task != "regression":
        raise InvalidInputError(
            f"--tolerance: these models are for {task}; expected ones that predict a number. "
            "Leave it out"
        )
    sources = _read(bundles, data, hints)
    rows = choose_rows(manifests, sources, split)
    chosen = [[source.examples[row] for row in rows.indices.tolist()] for source in sources]
    groups, warnings = find_groups(manifests, chosen[1], group)
    sample, versions = _sample(manifests, len(groups)), []
    for name, bundle, judge, own in zip(_NAMES, bundles, alignment[:2], chosen, strict=True):
        with _blaming(name, bundle):
            versions.append(Version(name, bundle, judge, own, sample, device))
    before, after = versions

    answers = [Answers(one.target, one.logits, one.labels) for one in versions]
    metrics = compare_metrics(answers[0], answers[1], groups)
    if any((one.judge.places < 0).any() for one in versions):
        del metrics["log_loss"]  # it is infinite for a class that a version lacks
    pairing = pair_concepts(before, after)
    flips = FlipFinder(before, after, decide(before, after, tolerance), pairing)
    trained_on = rows.trained_on
    if rows.is_marked:
        trained_on = [_trained_on_test(*pair) for pair in zip(versions, sources, strict=True)]
    warnings += _training_warnings(versions, trained_on)
    if bundles[0].sha256 == bundles[1].sha256:
        warnings.append("OLD and NEW are the same bundle. Name each version's own folder.")
    if (count := int(groups.max()) + 1) < FEWEST:
        unit = "examples" if count == len(groups) else "groups"
        warnings.append(f"There are too few {unit} for reliable intervals: {count}.")
    report = Report(
        old=_compared(bundles[0], trained_on[0]),
        new=_compared(bundles[1], trained_on[1]),
        task=task,
        examples=len(groups),
        groups=count,
        scope=rows.scope,
        warnings=warnings,
        classes_gained=alignment.gained,
        classes_lost=alignment.lost,
        metrics=metrics,
        flips=flips.summary(examples),
        concepts=compare_concepts(before, after, pairing),
    )
    return Comparison(replace(report, requirements=check(requirements, report)), flips.every_flip)


def _read(bundles: Sequence[Bundle], data: Path, hints: Hints) -> list[Source]:
    """Each version reads the data as it did in training, so their columns may differ."""
    sources = []
    for name, bundle in zip(_NAMES, bundles, strict=True):
        with _blaming(name, bundle):
            sources.append(read_source_for(bundle, data, hints))
    before, after = ([one.origin for one in source.examples] for source in sources)
    if before != after:
        raise InvalidInputError(
            f"OLD finds {len(before):,} examples in {data} and NEW finds {len(after):,}; expected "
            "the same ones. Give a file with one header, or choose a sheet with --sheet"
        )
    if bundles[1].manifest.target.task != "multilabel":
        for was, now in zip(sources[0].examples, sources[1].examples, strict=True):
            if was.label != now.label:
                columns = listed(source.label_column for source in sources)
                raise InvalidInputError(
                    f"{now.origin}: OLD's label is {quoted(was.label)} and NEW's is "
                    f"{quoted(now.label)}, from the columns {columns}; expected two models that "
                    "predict the same thing. `evaluate` each instead"
                )
    return sources


@contextmanager
def _blaming(name: str, bundle: Bundle) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"for {name}, {bundle.path}: {error}") from error


def _sample(manifests: Sequence[Manifest], count: int) -> np.ndarray:
    """The rows on which the concepts are compared. Several arrays of each size are held at once."""
    limits = [input_kind(one.input).audited_examples for one in manifests]
    limits += [max(max_examples_in_memory(one) // 4, 1) for one in manifests]
    return np.sort(np.random.default_rng(0).permutation(count)[: min(limits)])


def _trained_on_test(version: Version, source: Source) -> int | None:
    """The marks are believed, unless a version that was trained on other data stores such rows."""
    is_suspect = version.stored_examples_among_these() and not own_splits(version.manifest, source)
    return None if is_suspect else 0


def _training_warnings(versions: Sequence[Version], counts: Sequence[int | None]) -> Iterator[str]:
    unknown = []
    for version, count in zip(versions, counts, strict=True):
        if count:
            yield f"{version.name} was trained on {count:,} of these examples, which flatters it."
        elif count is None and (stored := version.stored_examples_among_these()):
            yield (
                f"{version.name} was probably trained on some of these examples, which flatters "
                f"it: {stored:,} of the training examples that it stores are among them."
            )
        elif count is None:
            unknown.append(version.name)
    if unknown:
        yield (
            f"Can't tell whether {' or '.join(unknown)} was trained on any of these examples. If "
            "they are all new, mark them as a test split."
        )


def _compared(bundle: Bundle, trained_on: int | None) -> Compared:
    manifest, target = bundle.manifest, bundle.manifest.target
    names = (bundle.name, bundle.version, manifest.family, bundle.sha256)
    return Compared(*names, target.positive, list(target.thresholds), trained_on)
