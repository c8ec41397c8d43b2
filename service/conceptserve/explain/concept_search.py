"""Finding a few concept changes that flip a label. The head is linear, so the model isn't run."""

from collections.abc import Sequence

import numpy as np

from conceptserve.bundle.manifest import Manifest
from conceptserve.explain.beliefs import nearest_value
from conceptserve.explain.readings import reading
from conceptserve.explain.terms import Sums
from conceptserve.results import Change, Intervention
from conceptserve.targets.classification import lead, runners_up

MAX_CHANGES = 10
MIN_MARGIN = 0.01  # by which the new label must win, so that it also wins on another device
# Of a concept's training range. Near a tie, a far smaller change would do, but nobody could see it.
_LEAST_STEP = 0.05
_MOST_EXTRA_DIGITS = 6


class ConceptSearch:
    """Immutable, so any thread may use it.

    A move sets a named concept to one of its values. In a model without named concepts, a move
    takes one activation to an end of its training range.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        moves: list[tuple[int, int, Sequence[int], Sequence[float]]] = [
            (owner, value, named.concepts, activations)
            for owner, named in enumerate(manifest.named_concepts)
            for value, activations in enumerate(named.activations)
        ] or [
            (owner, 0, [owner], [end])
            for owner, concept in enumerate(manifest.concepts)
            for end in concept.seen or ()
        ]
        self._owners = np.array([move[0] for move in moves], int)
        ranges = (concept.seen or (0, 0) for concept in manifest.concepts)
        self._least_steps = np.array([_LEAST_STEP * (high - low) for low, high in ranges])
        self._values = [move[1] for move in moves]
        # moves × the most terms that any move sets. Padding repeats the first term, with weight 0.
        shape = (len(moves), max((len(move[2]) for move in moves), default=1))
        self._ids, self._settings, self._used = np.zeros(shape, int), *np.zeros((2, *shape))
        for row, (_, _, ids, settings) in enumerate(moves):
            self._ids[row] = ids[0]
            self._ids[row, : len(ids)], self._settings[row, : len(ids)] = ids, settings
            self._used[row, : len(ids)] = 1

    def find(self, sums: Sums, target: int | None, fixed: Sequence[int]) -> list[Change]:
        """The fewest changes found that give `target` or a runner-up. Empty if none were found."""
        steps = (self._settings - sums.activations[self._ids]) * self._used
        steps[np.isin(self._ids, fixed).any(1)] = 0
        best: dict[int, np.ndarray] = {}
        for rival in runners_up(sums.logits) if target is None else [target]:
            if effects := self._towards(rival, sums, steps, len(best) - 1 if best else MAX_CHANGES):
                best, target = effects, rival
        if not best:
            return []
        assert target is not None
        if self._manifest.named_concepts:
            return [self._correction(move, sums) for move in best]
        fraction = _fraction_needed(sums.logits, sum(best.values(), np.zeros(1)), target)
        moves = list(best)
        visible = (self._least_steps[self._owners[moves]] / np.abs(steps[moves, 0])).min()
        fraction = max(fraction, min(float(visible), 1))
        concepts = (self._manifest.concepts[owner] for owner in self._owners[moves])
        if any(concept.measure == "presence" for concept in concepts):
            fraction = 1  # a word is there or it isn't
        return [self._adjustment(move, sums, fraction * steps[move, 0]) for move in best]

    def _towards(
        self, target: int, sums: Sums, steps: np.ndarray, max_moves: int
    ) -> dict[int, np.ndarray]:
        """Greedily picks moves that favour `target` over the leading class.

        It returns each move's effect on the logits.
        """
        logits, free = sums.logits.astype(np.float64), np.ones(len(steps), bool)
        effects: dict[int, np.ndarray] = {}
        while lead(logits, target) < MIN_MARGIN:
            leader = int(np.where(np.arange(len(logits)) == target, -np.inf, logits).argmax())
            weights = sums.relevances[target] - sums.relevances[leader]
            gains = (weights[self._ids] * steps).sum(1) * free
            if len(effects) == max_moves or not (gains > 0).any():
                return {}
            move = int(gains.argmax())
            effects[move] = sums.relevances[:, self._ids[move]] @ steps[move]
            logits += effects[move]
            free &= self._owners != self._owners[move]
        for move in list(effects):  # a later move may have made an earlier one needless
            if lead(logits - effects[move], target) >= MIN_MARGIN:
                logits -= effects.pop(move)
        return effects

    def _correction(self, move: int, sums: Sums) -> Change:
        named, chosen = self._manifest.named_concepts[self._owners[move]], self._values[move]
        now = nearest_value(np.array(named.activations), sums.activations[list(named.concepts)])
        value = named.values[chosen]
        return Change(
            intervention=Intervention(named.name, value=value),
            before=named.values[now] if now != chosen else f"probably {value}",
            after=value,
        )

    def _adjustment(self, move: int, sums: Sums, step: float) -> Change:
        concept = self._manifest.concepts[self._owners[move]]
        assert concept.seen is not None
        before = float(sums.activations[self._owners[move]])
        # It may have started outside the range.
        after = float(np.clip(before + step, *concept.seen))
        for more_digits in range(_MOST_EXTRA_DIGITS + 1):
            old, new = reading(concept, before, more_digits), reading(concept, after, more_digits)
            if old != new:
                break
        return Change(
            intervention=Intervention(concept.name, activation=after), before=old, after=new
        )


def _fraction_needed(logits: np.ndarray, effect: np.ndarray, target: int) -> float:
    """The smallest fraction of an effect that still makes the target win by MIN_MARGIN."""
    lacking, gained = MIN_MARGIN + logits - logits[target], effect[target] - effect
    helped = (lacking > 0) & (gained > 0)
    return float((lacking[helped] / gained[helped]).max())
