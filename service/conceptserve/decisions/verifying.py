"""Checking a decision log for consistency, and against its models and inputs if they are given."""

import gzip
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from conceptserve import results
from conceptserve.bundle.directory import find_models, find_versions
from conceptserve.bundle.manifest import BIAS, MANIFEST_FILE, RELEVANCES
from conceptserve.bundle.reading import file_sha256, open_version
from conceptserve.bundle.replay import REPLAY_TOLERANCES
from conceptserve.bundle.versions import is_bundle
from conceptserve.decisions.consistency import (
    MismatchError,
    Record,
    check_consistency,
    parse_record,
)
from conceptserve.decisions.sequences import Sequences
from conceptserve.errors import ConceptServeError, InvalidInputError, quoted
from conceptserve.explain.readings import UNKNOWN, reading
from conceptserve.inputs.raw import Input, RawInput, raw_input
from conceptserve.local import LocalModel, text_column_of
from conceptserve.predictor import Predictor

_GZIP = b"\x1f\x8b"


@dataclass
class Tally:
    records: int = 0
    rerun: int = 0  # records whose input was found
    problems: Counter[str] = field(default_factory=Counter)  # by kind


@dataclass(frozen=True)
class Problem:
    where: str
    kind: str  # unreadable, gap, inconsistent, model or rerun
    message: str


class Verifier:
    """Keeps a few models and an index of the inputs in memory, however long the log is."""

    def __init__(
        self,
        models: Path | None,
        inputs: Callable[[], Iterable[Input | RawInput]],
        texts: Callable[[str], Iterable[Input | RawInput]] | None = None,
    ) -> None:
        """`texts` gives the inputs for a text model with that column, in place of `inputs`."""
        self.tally = Tally()
        self._has_models = models is not None
        self._bundles: dict[str, Path] = {}
        # (hash, name, version): one bundle may be copied under several names or versions.
        self._locations: set[tuple[str, str, int]] = set()
        for name, folder in find_models(models).items() if models else ():
            for version, path in find_versions(folder).items():
                if is_bundle(path):
                    self._bundles[sha256 := file_sha256(path / MANIFEST_FILE)] = path
                    self._locations.add((sha256, name, version))
        self._inputs, self._texts = inputs, texts
        self._sequences = Sequences()
        self._model = lru_cache(8)(self._load)

    def check(self, *logs: Path) -> Iterator[Problem]:
        """Takes all the files of a rotated log at once, in any order."""
        for where, mismatch in self._mismatches(logs):
            self.tally.problems[mismatch.kind] += 1
            yield Problem(where, mismatch.kind, str(mismatch))

    def _mismatches(self, logs: Iterable[Path]) -> Iterator[tuple[str, MismatchError]]:
        for log in logs:
            try:
                for number, line in enumerate(_lines(log), start=1):
                    where = f"{log}, line {number}"
                    for mismatch in self._check_line(line, where) if line.strip() else ():
                        yield where, mismatch
            except MismatchError as damage:  # the other files are still checked
                yield str(log), damage
            self._sequences.end_file()
        yield from self._sequences.between_files()

    def _check_line(self, line: bytes, where: str) -> Iterator[MismatchError]:
        self.tally.records += 1
        try:
            record = parse_record(line)
            yield from self._sequences.add(record.writer, record.sequence, where)
            check_consistency(record)
            if not self._has_models:
                return
            model = self._model(record.model_sha256)
            if isinstance(model, str):
                raise MismatchError("model", f"{record.model} version {record.version}: {model}")
            predictor, inputs = model
            names = [record.model, ""] if record.model == predictor.bundle.name else [record.model]
            if not any((record.model_sha256, n, record.version) in self._locations for n in names):
                claimed = f"{quoted(record.model)} version {quoted(record.version)}"
                raise MismatchError("model", f"that bundle is not {claimed}")
            _check_constants(record, predictor)
            if record.input_sha256 in inputs:
                self.tally.rerun += 1
                _check_rerun(record, predictor, inputs[record.input_sha256])
        except MismatchError as mismatch:
            yield mismatch

    def _load(self, sha256: str) -> tuple[Predictor, dict[str, Input | RawInput]] | str:
        """Returns the model and the inputs that it can read, by hash; or why it can't be loaded."""
        if sha256 not in self._bundles:
            return f"no bundle has the SHA-256 {quoted(sha256)}"
        try:
            predictor = Predictor(open_version(self._bundles[sha256]), "cpu", max_batch=1)
        except ConceptServeError as error:
            return str(error)
        inputs, column = {}, text_column_of(predictor)
        for value in self._texts(column) if self._texts and column is not None else self._inputs():
            try:
                if (raw := raw_input(value, column)).form in predictor.kind.forms:
                    inputs[predictor.kind.sha256(raw)] = value
            except InvalidInputError:
                continue  # the input may be meant for another model
        return predictor, inputs


def logged_versions(logs: Iterable[Path]) -> set[int]:
    """The version numbers that the logs name. It passes over damage, which `check` reports."""
    versions = set()
    for log in logs:
        with suppress(MismatchError):
            for line in _lines(log):
                with suppress(MismatchError):
                    versions.add(parse_record(line).version)
    return versions


def _lines(log: Path) -> Iterator[bytes]:
    """Rotation often gzips a log. Its first bytes say so, whatever its name."""
    with log.open("rb") as file:
        try:
            yield from gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP) else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            message = f"got a damaged gzip file ({error}); expected a whole one, so copy it again"
            raise MismatchError("unreadable", message) from error


def _check_constants(record: Record, predictor: Predictor) -> None:
    """The names, the bias and any fixed relevances can be checked without the input."""
    manifest, explanation = predictor.bundle.manifest, record.explanation
    named = {explanation.label, explanation.against or explanation.label}
    named.update(score.label for score in (*record.classes, record.original) if score)
    if unknown := named - set(manifest.classes):
        raise MismatchError("model", f"the model has no class {quoted(min(unknown))}")
    target = manifest.target
    thresholds = dict(zip(manifest.classes, target.thresholds, strict=False))
    threshold = target.thresholds[0] if target.positive else thresholds.get(record.label)
    if (record.task, record.positive, record.threshold) != (
        target.task,
        target.positive or "",
        threshold,
    ):
        raise MismatchError("model", "the task or the threshold is not the model's")
    if record.task == "multilabel" and record.labels != [
        s.label for s in record.classes if s.probability >= thresholds[s.label]
    ]:
        raise MismatchError("model", "the labels don't follow from the model's thresholds")
    if record.value is not None and target.interval and record.interval:
        margin = target.interval.margins[np.searchsorted(target.interval.cuts, record.value)]
        _require_close(
            "model", "the interval's low end", record.interval.low, record.value - margin
        )
        _require_close(
            "model", "the interval's high end", record.interval.high, record.value + margin
        )
    signs = np.zeros(len(manifest.classes))
    signs[manifest.classes.index(explanation.label)] += 1
    if explanation.against:
        signs[manifest.classes.index(explanation.against)] -= 1
    _require_close("model", "the bias", explanation.bias, float(signs @ predictor.constants[BIAS]))
    for term in explanation.terms:
        index = term.concept_id
        if not 0 <= index < len(manifest.concepts):
            raise MismatchError("model", f"the model has no concept {quoted(index)}")
        concept = manifest.concepts[index]
        if (concept.name, concept.group) != (term.concept_name, term.group):
            raise MismatchError("model", f"concept {index} is not {quoted(term.concept_name)}")
        if not (concept.columns or concept.rule) and term.value != reading(
            concept, term.activation
        ):
            raise MismatchError(
                "model", f"{concept.name!r} doesn't have the value {quoted(term.value)}"
            )
        if term.span and not manifest.has_spans:
            raise MismatchError("model", f"{concept.name!r} has a span, but the model gives none")
        if manifest.fixed_relevances:
            relevance = float(signs @ predictor.constants[RELEVANCES][0, :, index])
            what = f"the relevance of {term.concept_name!r}"
            _require_close("model", what, term.relevance, relevance)


def _check_rerun(record: Record, predictor: Predictor, value: Input | RawInput) -> None:
    logged, model = record.explanation, LocalModel(predictor)
    concepts = predictor.bundle.manifest.concepts
    tolerance = REPLAY_TOLERANCES["tf32" if record.tf32 else predictor.precision]
    require_close = partial(_require_close, "rerun", tolerance=tolerance)
    predict = partial(model.predict, value, interventions=record.interventions)
    try:
        again = predict(top_k=2**31, label=logged.label, against=logged.against)
    except ConceptServeError as error:
        raise MismatchError("rerun", f"its input now fails: {error}") from error
    # Compare logits rather than labels, since another device may break a near tie differently.
    for one, other in zip(record.classes[:1], again.classes, strict=False):
        require_close("the highest logit", one.logit, other.logit)
        if one.label != other.label:
            require_close(f"the logit of {one.label!r}", one.logit, _logit(predict, one.label))
    if (original := record.original) and again.original:
        if not record.positive:
            require_close("the original logit", original.logit, again.original.logit)
        logit = _logit(partial(model.predict, value), original.label)
        require_close(f"the original logit of {original.label!r}", original.logit, logit)
    if record.label == again.label:
        reasons = {one.concept_id: (one.concept_name, one.contribution) for one in again.reasons}
        for reason in record.reasons:
            name, contribution = reasons.get(reason.concept_id, (reason.concept_name, 0))
            require_close(f"the reason {name!r}", reason.contribution, contribution)
            if name != reason.concept_name:
                raise MismatchError("rerun", f"the reason {name!r} has other words")
    require_close("the novelty", record.novelty, again.novelty)
    same = [one.probability for one in again.classes if one.label == record.label]
    require_close("the probability", record.probability, next(iter(same), again.probability))
    require_close("the logit", logged.logit, again.explanation.logit)
    terms = {term.concept_id: term for term in again.explanation.terms}
    for term in logged.terms:
        now = terms.get(term.concept_id) or replace(term, contribution=0)  # zeros aren't listed
        for name in ("contribution", "activation"):
            what = f"the {name} of {term.concept_name!r}"
            require_close(what, getattr(term, name), getattr(now, name))
        if term.overridden != now.overridden:
            raise MismatchError("rerun", f"{term.concept_name!r} is wrongly marked as overridden")
        if term.span != now.span and not _has_same_words(
            term.span, now.span, raw_input(value, text_column_of(predictor))
        ):
            raise MismatchError("rerun", f"{term.concept_name!r} shows another passage of the text")
        if not _shows_same_part(term, now, bool(concepts[term.concept_id].columns), tolerance):
            raise MismatchError("rerun", f"{term.concept_name!r} shows another part of the input")
    listed = sum(term.contribution for term in logged.terms)
    rest = again.explanation.logit - again.explanation.bias - listed
    require_close("the remainder", logged.remainder, rest, scale=logged.logit)


def _logit(predict: Callable[..., results.Prediction], label: str) -> float:
    reply = predict(label=label)
    listed = (one.logit for one in reply.classes if one.label == label)
    return next(listed, reply.explanation.logit)


def _has_same_words(logged: results.Span | None, now: results.Span | None, text: RawInput) -> bool:
    """Another device may break a tie between the copies of a repeated phrase the other way."""
    if not (logged and now and logged.end <= len(text.value)):
        return False
    return bool(text.value[logged.start : logged.end] == text.value[now.start : now.end])


def _shows_same_part(
    logged: results.Term, now: results.Term, is_column: bool, tolerance: float
) -> bool:
    if is_column:  # a missing number is replaced by the mean, so both hash the same
        return logged.value == now.value or UNKNOWN in logged.value + now.value
    if logged.box == now.box or not (logged.box and (similarity := now.similarity_map)):
        return (logged.box, logged.nearest_exemplar) == (now.box, now.nearest_exemplar)
    # Another device may break a tie between patches the other way.
    box, extent = logged.box, similarity.extent
    xs = (np.arange(similarity.width) + 0.5) * extent.width / similarity.width - box.x
    ys = (np.arange(similarity.height) + 0.5) * extent.height / similarity.height - box.y
    inside = np.outer((ys > 0) & (ys < box.height), (xs > 0) & (xs < box.width)).ravel()
    best = np.array(similarity.values)[inside].max(initial=-np.inf)
    return bool(now.activation - best <= tolerance * max(1, abs(now.activation)))


def _require_close(
    kind: str,
    what: str,
    logged: float,
    actual: float,
    scale: float = 0,
    tolerance: float = REPLAY_TOLERANCES["float32"],
) -> None:
    if not abs(logged - actual) <= tolerance * max(1, abs(actual), abs(scale)):
        raise MismatchError(kind, f"{what} is {logged:.6g}, but the model gives {actual:.6g}")
