"""Comparing the model's own terms with post-hoc methods, in faithfulness, stability and time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch

from conceptserve.bundle.manifest import ACTIVATIONS, LOGITS, PEAK_PATCHES, RELEVANCES
from conceptserve_training import progress
from conceptserve_training.audit.post_hoc import SAMPLING, Method, PostHoc
from conceptserve_training.audit.subject import Subject
from conceptserve_training.inputs.regions import Regions


@dataclass(frozen=True)
class MethodFigures:
    faithfulness: float | None  # a correlation: 1 is best
    faithfulness_error: float | None  # the standard error over examples
    lipschitz: float | None  # 0 is best
    lipschitz_same_seed: float | None  # leaves out the noise of drawing new samples
    seconds: float  # for one explanation; 0 if the method wasn't run


@dataclass(frozen=True)
class Comparison:
    examples: int
    other_examples: int  # the first of those, which the post-hoc methods also got
    neighbours: int
    regions: int
    samples: int  # for LIME and KernelSHAP
    steps: int  # for integrated gradients
    terms_located_by: str | None  # columns, boxes, or concepts
    why_no_gradients: str | None
    methods: dict[str, MethodFigures]


def compare(subject: Subject, every_method: bool = False) -> Comparison | None:
    """A quick audit of large pictures skips the post-hoc methods, unless `every_method` is set."""
    if not (regions := subject.regions(side=4 if subject.kind.is_large else 7)):
        return None
    usual = int(np.clip(2000 // regions.count, 3, 20))
    examples = _examples(subject)[: subject.count(3, usual, quick=3, fewest=2)]
    # They take 180 passes for a picture where the terms take 18, and no verdict depends on them.
    others = min(subject.count(3, usual, quick=1.35, fewest=int(every_method)), len(examples))
    post_hoc, own = PostHoc(subject, regions, is_used=others > 0), _OwnTerms(subject, regions)
    methods = {"terms": own.terms} | post_hoc.methods
    if subject.has_learned_relevances:
        methods["relevances"] = own.relevances
    neighbours = (1 if subject.kind.is_large else 4) if regions.continuous.any() else 0
    measured = {name: defaultdict[str, list[float]](list) for name in methods}
    random = np.random.default_rng(0)

    steps = len(examples) * len(methods) - (len(examples) - others) * len(post_hoc.methods)
    with progress.bar("audit: faithfulness", steps) as bar, torch.random.fork_rng(devices=[]):
        for turn, example in enumerate(examples):
            x = subject.data.inputs[example]
            label = int(subject.explained[example])
            removed = subject.run(regions.each_removed(x))
            whole = subject.margins(subject.outputs[LOGITS][example, None])[0, label]
            drops = whole - subject.margins(removed[LOGITS])[:, label]
            near = [regions.neighbour(x, random) for _ in range(neighbours)]
            for name, method in methods.items():
                if turn >= others and name in post_hoc.methods:
                    continue
                bar.note(f"{turn + 1} of {len(examples)}, {name}")
                found = measured[name]
                torch.manual_seed(example)
                start = perf_counter()
                explanation = method(x, label)
                found["seconds"].append(perf_counter() - start)
                claims = own.by_region(example, removed) if name == "terms" else explanation
                if claims is not None and name != "relevances":
                    found["faithfulness"].append(_correlation(claims, drops))
                found["lipschitz"].append(_lipschitz(method, label, explanation, near, seed=None))
                if name in SAMPLING and not subject.kind.is_large:
                    found["same_seed"].append(_lipschitz(method, label, explanation, near, example))
                bar.advance()
        bar.note(f"{len(examples)} of {len(examples)}")
    return Comparison(
        examples=len(examples),
        other_examples=others,
        neighbours=neighbours,
        regions=regions.count,
        samples=post_hoc.samples,
        steps=post_hoc.steps,
        terms_located_by=own.located_by,
        why_no_gradients=post_hoc.why_no_gradients,
        methods={name: _summarise(found) for name, found in measured.items()},
    )


def _examples(subject: Subject) -> list[int]:
    """Leaves out a normal class's answers if it can, since they have no patch to be faithful to."""
    found = subject.decisive_terms()[0].tolist() if subject.manifest.patch_grid else []
    return found or list(range(len(subject.data)))


class _OwnTerms:
    def __init__(self, subject: Subject, regions: Regions) -> None:
        self._subject, self._regions, manifest = subject, regions, subject.manifest
        self.located_by = None
        if all(concept.column is not None or concept.gone for concept in manifest.concepts):
            self.located_by = "columns"
        elif manifest.patch_grid:
            self.located_by = "boxes"
        elif not manifest.fixed_relevances:  # with fixed ones, faithfulness would always be 1
            self.located_by = "concepts"

    def terms(self, x: np.ndarray, label: int) -> np.ndarray:
        terms: np.ndarray = self._subject.terms(self._subject.run(x[None]), np.array([label]))[0]
        return terms

    def relevances(self, x: np.ndarray, label: int) -> np.ndarray:
        by_class = self._subject.run(x[None])[RELEVANCES]
        relevances: np.ndarray = self._subject.margins(by_class)[0, label]
        return relevances

    def by_region(self, example: int, removed: dict[str, np.ndarray]) -> np.ndarray | None:
        """What the terms attribute to each region, or None if they have no place in the input."""
        subject, manifest = self._subject, self._subject.manifest
        terms = subject.contributions[example]
        if self.located_by == "columns":
            credited = np.zeros(self._regions.count)
            for concept, term in zip(manifest.concepts, terms, strict=True):
                credited[list(concept.columns)] += term  # a pair is lost with either column
            return credited
        if self.located_by == "concepts":
            by_class = subject.margins(subject.sums(example).relevances[None])
            relevances = by_class[0, subject.explained[example]]
            moves: np.ndarray = (subject.activations[example] - removed[ACTIVATIONS]) @ relevances
            return moves
        if not (grid := manifest.patch_grid):
            return None
        side = self._regions.side
        cells = subject.outputs[PEAK_PATCHES][example].tolist()
        boxes = np.array([grid.box(cell, (side, side)) for cell in cells])
        x, y, width, height = boxes.T[..., None]
        # The share of each box that lies in each column, and each row, of regions.
        across = np.diff(((np.arange(side + 1) - x) / width).clip(0, 1))
        down = np.diff(((np.arange(side + 1) - y) / height).clip(0, 1))
        shares: np.ndarray = np.einsum("k,kr,kc->rc", terms, down, across)
        return shares.ravel()


def _summarise(found: dict[str, list[float]]) -> MethodFigures:
    known = [value for value in found["faithfulness"] if np.isfinite(value)]
    error = float(np.std(known, ddof=1) / len(known) ** 0.5) if len(known) > 1 else None
    stability = _mean(found["lipschitz"]), _mean(found["same_seed"])
    return MethodFigures(_mean(known), error, *stability, float(np.median(found["seconds"] or 0)))


def _mean(values: Iterable[float]) -> float | None:
    known = [value for value in values if np.isfinite(value)]
    return float(np.mean(known)) if known else None


def _correlation(claims: np.ndarray, drops: np.ndarray) -> float:
    """Is NaN if all removals have the same effect, and else 0 for a constant explanation."""
    claims, drops = claims[np.isfinite(claims)], drops[np.isfinite(claims)]
    if len(drops) < 3 or not np.ptp(drops):
        return np.nan
    return float(np.corrcoef(claims, drops)[0, 1]) if np.ptp(claims) else 0.0


def _lipschitz(
    method: Method,
    label: int,
    explanation: np.ndarray,
    near: list[tuple[np.ndarray, float]],
    seed: int | None,
) -> float:
    """Explanations are scaled to length one first, since the methods' scales differ."""

    def unit(vector: np.ndarray) -> np.ndarray:
        scaled: np.ndarray = np.nan_to_num(vector) / (np.sqrt(np.nansum(vector**2)) or 1)
        return scaled

    ratios = []
    for x, distance in near:
        if seed is not None:
            torch.manual_seed(seed)
        if distance:
            ratios.append(np.linalg.norm(unit(method(x, label)) - unit(explanation)) / distance)
    return float(max(ratios, default=np.nan))
