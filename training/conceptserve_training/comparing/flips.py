"""The decisions that flipped, each with the terms that moved most."""

from collections.abc import Hashable, Iterator

import numpy as np

from conceptserve.bundle.manifest import ACTIVATIONS
from conceptserve_training.comparing.decisions import Decisions
from conceptserve_training.comparing.pairing import Pairing
from conceptserve_training.comparing.report import Flip, Flips, MovedTerm
from conceptserve_training.comparing.versions import Version

TERMS = 3  # for each flip
_BLOCK = 64  # rows whose outputs are held at once
_KINDS = ("broken", "fixed", "changed")


class FlipFinder:
    def __init__(self, old: Version, new: Version, decisions: Decisions, pairing: Pairing) -> None:
        self._versions, self._decisions = (old, new), decisions
        # A term is followed under its name, or else to the concept that it became.
        named = set(pairing.namesakes.values())
        pairs = {j: i for j, i in pairing.same.items() if i not in named} | pairing.namesakes
        # A column's terms count as one, since some families give each of its categories a term.
        keys: list[list[Hashable]] = [
            [old.columns_of(i) or i for i in range(len(old.manifest.concepts))],
            [new.columns_of(j) or pairs.get(j, -1 - j) for j in range(len(new.manifest.concepts))],
        ]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys[1] + keys[0]))}
        self._count = len(places)
        # For each version, the term that each of its concepts counts towards.
        self._terms = [np.array([places[key] for key in own]) for own in keys]

    def summary(self, examples: int) -> Flips:
        """It has this many `examples` of each kind: those whose answers moved furthest."""
        decisions = self._decisions
        order = (-decisions.moves).argsort(kind="stable")
        order = order[decisions.flipped[order]]
        rows = {kind: order[decisions.kinds[order] == kind] for kind in _KINDS}
        return Flips(
            total=len(order),
            share=len(order) / len(decisions.flipped),
            fixed=len(rows["fixed"]),
            broken=len(rows["broken"]),
            changed=len(rows["changed"]),
            tolerance=decisions.tolerance,
            by_class=decisions.by_class(),
            examples=[flip for own in rows.values() for flip in self._flips(own[:examples])],
        )

    def every_flip(self) -> Iterator[Flip]:
        return self._flips(np.flatnonzero(self._decisions.flipped))

    def _flips(self, rows: np.ndarray) -> Iterator[Flip]:
        decisions, new = self._decisions, self._versions[1]
        for start in range(0, len(rows), _BLOCK):
            block = rows[start : start + _BLOCK]
            for row, terms in zip(block.tolist(), self._moved_terms(block), strict=True):
                before, after = decisions.answer(0, row), decisions.answer(1, row)
                yield Flip(
                    source=new.source(row),
                    input=new.input_text(row),
                    kind=decisions.kinds.item(row),
                    truth=decisions.truth(row),
                    old=before.text,
                    new=after.text,
                    old_probability=before.probability,
                    new_probability=after.probability,
                    terms=terms,
                )

    def _moved_terms(self, rows: np.ndarray) -> Iterator[list[MovedTerm]]:
        directions = self._decisions.directions(rows)
        outputs, terms = [one.run(rows) for one in self._versions], []
        for version, own, places in zip(self._versions, outputs, self._terms, strict=True):
            relevances = version.relevances(own, np.arange(directions.shape[1]))
            mixed = (directions[:, None] @ relevances)[:, 0] * own[ACTIVATIONS]
            terms.append(np.array([np.bincount(places, row, self._count) for row in mixed]))
        moves = np.abs(terms[1] - terms[0])

        def moved(place: int, term: int) -> MovedTerm:
            ids = [np.flatnonzero(places == term).tolist() for places in self._terms]
            side = int(bool(ids[1]))
            version, (first, *others) = self._versions[side], ids[side]
            concept = version.manifest.concepts[first]
            columns = " & ".join(version.kind.column_names[index] for index in concept.columns)
            old, new = (float(terms[s][place, term]) if ids[s] else None for s in (0, 1))
            value = version.evidence(first, int(rows[place]), outputs[side], place)
            return MovedTerm(columns if others else concept.name, value, old, new)

        for place, own_moves in enumerate(moves):
            largest = (-own_moves).argsort(kind="stable")[:TERMS]
            least = 1e-4 * np.abs(terms[1][place]).max()  # less is rounding
            yield [moved(place, term) for term in largest.tolist() if own_moves[term] > least]
