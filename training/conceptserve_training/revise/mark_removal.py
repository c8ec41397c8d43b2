"""The steps that take marks out of a prototype model's graph, in the order that they are called."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import ACTIVATIONS, LOGITS, RELEVANCES, ConceptSpec
from conceptserve.bundle.reading import Bundle
from conceptserve.errors import InvalidInputError
from conceptserve_training.data.dataset import Encoded, Split
from conceptserve_training.exporting.stored_marks import PASTED, read_marks
from conceptserve_training.inputs.images.marks import Mark, patch_box
from conceptserve_training.inputs.images.shared_marks import POOL
from conceptserve_training.revise import prototype_editing as editing
from conceptserve_training.revise.heads import Head, Sample
from conceptserve_training.revise.mark_detector import fit_detector
from conceptserve_training.revise.mark_effects import Effects, measure_effects
from conceptserve_training.revise.mark_filter import (
    UNMARKED,
    add_filter,
    detector_outputs,
    fit_leak,
)
from conceptserve_training.revise.marking import Region, mark_in_box
from conceptserve_training.revise.new_prototypes import finish_maps, with_successors
from conceptserve_training.revise.patch_graph import PatchGraph
from conceptserve_training.revise.picture_features import Pasted, Pictures
from conceptserve_training.targets.registry import target_for
from conceptserve_training.targets.target import Target

_TRAINING_PICTURES = 600  # or 20 a class, if that is more
_MOVED = 0.2  # of the pasted copies of a mark that keeps its place
_FEWEST_PASTED = 40


class Changes(NamedTuple):
    concepts: tuple[ConceptSpec, ...]  # the new ones come last
    retired: list[int]
    like: list[int]  # for each new concept, an old one of its class
    sources: dict[int, editing.Patch]  # by id
    matches: editing.Matches


class Removal:
    def __init__(self, old: Bundle, splits: Mapping[Split, Encoded]) -> None:
        self._old, self._manifest = old, old.manifest
        assert old.manifest.patch_grid
        self._grid, self.graph = old.manifest.patch_grid, PatchGraph(old)
        self._backbone, self._columns = self.graph.backbone(), self.graph.columns()
        self._plain: dict[Split, Pictures] = {}
        for name, data in splits.items():
            rows = self._training_rows(data) if name == "train" else np.arange(len(data))
            self._plain[name] = Pictures(self._backbone, data, rows, f"features: {name}")
        self.train = self._plain["train"]
        self._matches = editing.best_matches(self.graph, self.train)
        self._sources = editing.find_sources(self.graph, self.train)
        rest = self.graph.rest([RELEVANCES])
        self._relevances = rest.run(self.train.features[:1])[RELEVANCES]

    def mark_under(self, concept: int) -> Mark:
        """What a prototype's source has in common with its best matches."""
        name, column = self._manifest.concepts[concept].name, self._columns[concept]
        if column < 0:
            raise InvalidInputError(
                f"{name!r} is no longer a part of version {self._old.version}; expected a "
                "prototype that is. To mark what it showed, use --region"
            )
        top = self._matches.top(concept, POOL)
        source, data = self._sources.get(column, top[0]), self.train.data
        first, *alike = data.inputs[self.train.rows[[one.picture for one in (source, *top)]]]
        region = Region(name, first, patch_box(self._grid, source.cell, first.shape))
        return mark_in_box(region, alike, data)

    def paste(self, marks: Sequence[Mark]) -> None:
        """Also notes the old version's answers, before anything changes."""
        self._pasted = {name: self._copies(name, marks) for name in self._plain}
        self._earlier = self._copies("train", read_marks(self._old))  # for the head to ignore too
        target = target_for(self._manifest.target, self._manifest.classes)
        rest = self.graph.rest([LOGITS])
        self._answers = {
            pictures: target.reply(pictures.output(rest, LOGITS))[0]
            for name in self._plain.keys() - {"train"}
            for pictures in (self._plain[name], *self._pasted[name])
        }

    def filter(self) -> None:
        self._numbers: list[int] = []
        for number, pasted in enumerate(self._pasted["train"], len(self._manifest.marks) + 1):
            read = self.graph.reader(self.graph.latest(UNMARKED))
            detector = fit_detector(read, self.train, pasted, self._grid)
            leak = fit_leak(read, pasted, detector)
            add_filter(self.graph, number, detector, leak)
            self._numbers.append(number)
        self._has_mark = {
            name: self._detected(pictures, self._numbers, 0)[:, 0] > 0.5
            for name, pictures in self._plain.items()
        }

    def change_prototypes(self, named: Sequence[int]) -> Changes:
        """Retires those that are `named` or lie on the mark, and replaces them."""
        graph, concepts, columns = self.graph, self._manifest.concepts, self._columns.tolist()
        on = [index for index, concept in enumerate(concepts) if not concept.disabled]
        sources = {columns[i]: self._sources[columns[i]] for i in on if columns[i] in self._sources}
        marked = self._marked_cells(self._numbers)
        moved = editing.copy_again(graph, self.train, sources)
        lies_on_mark = partial(editing.lies_on_mark, self._matches, marked, self._grid)
        retired = [
            i
            for i in on
            if i in named or columns[i] in moved or lies_on_mark(i, sources.get(columns[i]))
        ]
        classes, numbers = self._manifest.classes, range(1, self._numbers[-1] + 1)
        kept = {columns[i]: classes.index(concepts[i].group) for i in on if i not in retired}
        # A class can also live off a mark with no prototype on it.
        helped = [i for i in on if classes.index(concepts[i].group) in self._suspects()]
        lost = {classes.index(concepts[i].group): i for i in (*helped, *named, *retired)}
        allowed = ~editing.touching(self._marked_cells(numbers) > 0.5, self._grid)
        sets = [self.train, *self._pasted["train"]]
        chosen = editing.choose_patches(graph, sets, self._wanted(lost, kept), kept, allowed)
        if not (kept or chosen):
            raise InvalidInputError(
                "every prototype lies on the mark, and no other patch tells the classes apart; "
                "expected a mark that leaves the subject in view. Give a tighter one with --region"
            )
        if like := [lost[self.train.labels[patch.picture]] for patch in chosen]:
            added = editing.embeddings(graph, self.train, chosen)
            graph.add_prototypes(added, [columns[index] for index in like])
        detectors = [detector_outputs(number)[1] for number in numbers]
        finish_maps(graph, self._manifest, self._grid, detectors, retired, len(like))

        by_id = {i: sources[columns[i]] for i in on if columns[i] in sources and i not in retired}
        by_id |= dict(enumerate(chosen, len(concepts)))
        revised = with_successors(concepts, like)
        for index in retired:
            revised[index] = revised[index].model_copy(update={"disabled": True})
        return Changes(
            tuple(revised), retired, like, by_id, editing.best_matches(graph, self.train)
        )

    def samples(self, changes: Changes) -> tuple[dict[Split, Sample], Sample]:
        """Each split as it is, and the training pictures together with their pasted copies."""
        rest = self.graph.rest([ACTIVATIONS])
        like = self._relevances[..., [*range(len(self._manifest.concepts)), *changes.like]]
        samples = {
            name: Sample(pictures.output(rest, ACTIVATIONS), like, pictures.labels)
            for name, pictures in self._plain.items()
        }
        copies = [*self._pasted["train"], *self._earlier]
        activations = [
            samples["train"].activations,
            *(one.output(rest, ACTIVATIONS) for one in copies),
        ]
        # A picture and its copies count once together, so the classes keep their frequencies.
        pictures = np.concatenate([np.arange(len(self.train)), *(one.originals for one in copies)])
        weights = 1 / np.bincount(pictures)[pictures]
        labels = self.train.labels[pictures]
        return samples, Sample(np.concatenate(activations), like, labels, weights / weights.mean())

    def effects(self, head: Head, target: Target) -> dict[Split, Effects]:
        rest = self.graph.rest([ACTIVATIONS])

        def answers(pictures: Pictures) -> np.ndarray:
            sample = Sample(pictures.output(rest, ACTIVATIONS), self._relevances, pictures.labels)
            return np.stack([self._answers[pictures], target.reply(head.logits(sample))[0]], axis=1)

        return {
            name: measure_effects(
                plain.labels,
                answers(plain),
                self._has_mark[name],
                np.concatenate([one.originals for one in self._pasted[name]]),
                np.concatenate([answers(one) for one in self._pasted[name]]),
                self._suspects(),
            )
            for name, plain in self._plain.items()
            if name != "train"
        }

    def found_in(self) -> dict[str, tuple[int, int]]:
        has_mark, labels = self._has_mark["train"], self.train.labels
        return {
            name: (int(has_mark[labels == label].sum()), int((labels == label).sum()))
            for label, name in enumerate(self._manifest.classes)
        }

    def activations(self, images: np.ndarray) -> np.ndarray:
        return self.graph.rest([ACTIVATIONS]).run(self._backbone.run(images))[ACTIVATIONS]

    def _suspects(self) -> np.ndarray:
        """The classes that have the mark most."""
        shares = np.array([found / count for found, count in self.found_in().values()])
        return np.flatnonzero(shares > (shares.max() + shares.min()) / 2)

    def _copies(self, split: Split, marks: Sequence[Mark]) -> list[Pasted]:
        each, moved = max(PASTED // (len(marks) or 1), _FEWEST_PASTED), _MOVED * (split == "train")
        plain, title = self._plain[split], f"pasted: {split}"
        return [Pasted(self._backbone, plain, mark, each, title, moved) for mark in marks]

    def _wanted(self, lost: Iterable[int], kept: Mapping[int, int]) -> dict[int, int]:
        """A mark can do a class's whole work with one prototype, so it gets as many as is usual."""
        had = Counter(one.group for one in self._manifest.concepts if not one.disabled)
        left, usual = Counter(kept.values()), round(np.median([*had.values()]))
        return {c: max(had[self._manifest.classes[c]], usual) - left[c] for c in lost}

    def _marked_cells(self, numbers: Sequence[int]) -> np.ndarray:
        """Training pictures × cells, from 0 to 1."""
        return self._detected(self.train, numbers, 1)[:, -self._grid.rows * self._grid.columns :]

    def _detected(self, pictures: Pictures, numbers: Sequence[int], output: int) -> np.ndarray:
        """One of the `detector_outputs`, at its highest over these marks."""
        batches = pictures.each(self.graph.rest([detector_outputs(n)[output] for n in numbers]))
        values = np.concatenate([np.max(list(batch.values()), axis=0) for batch in batches])
        return np.asarray(values[..., 0])

    def _training_rows(self, data: Encoded) -> np.ndarray:
        """A sample, with a few of each class and with the prototypes' sources."""
        classes = range(len(self._manifest.classes))
        rows = data.sample(max(_TRAINING_PICTURES, 20 * len(classes)))
        if len(rows) == len(data):
            return rows
        few = [np.flatnonzero(data.labels == label)[:10] for label in classes]
        wanted = {one.source_sha256 for c in self._manifest.concepts for one in c.exemplars[:1]}
        sources = [row for row in range(len(data) * bool(wanted)) if data.sha256(row) in wanted]
        return np.unique(np.concatenate([rows, *few, np.array(sources, int)]))
