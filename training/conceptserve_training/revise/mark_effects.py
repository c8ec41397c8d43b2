"""What a revision changed on held-out pictures, with and without the mark."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass

import numpy as np

from conceptserve.errors import ConceptServeError


@dataclass(frozen=True)
class Count:
    """Of how many pictures something holds, in the old version and the new."""

    pictures: int
    before: int
    after: int

    @classmethod
    def of(cls, holds: np.ndarray) -> "Count":
        """`holds` is pictures × (before, after)."""
        return cls(len(holds), *holds.sum(0).tolist())


@dataclass(frozen=True)
class Effects:
    """The data seldom has the mark in the wrong class, so only the last two show the leaning."""

    right_with_mark: Count
    right_without_mark: Count
    right_when_pasted: Count  # on pictures of other classes
    misled_when_pasted: Count  # where pasting turns the answer to a class that had the mark


def measure_effects(
    labels: np.ndarray,
    answers: np.ndarray,
    has_mark: np.ndarray,
    originals: np.ndarray,
    pasted: np.ndarray,
    suspects: np.ndarray,
) -> Effects:
    """`answers` and `pasted` are pictures × (before, after).

    `originals` has the picture that each pasted one is a copy of, and `suspects` are the classes
    that have the mark most in training.
    """
    others = ~np.isin(labels[originals], suspects)
    originals, pasted, right = originals[others], pasted[others], answers == labels[:, None]
    turned = (pasted != answers[originals]) & (pasted != labels[originals, None])
    return Effects(
        right_with_mark=Count.of(right[has_mark]),
        right_without_mark=Count.of(right[~has_mark]),
        right_when_pasted=Count.of(pasted == labels[originals, None]),
        misled_when_pasted=Count.of(
            turned & np.isin(pasted, suspects) if len(suspects) else turned
        ),
    )


def require_less_leaning(effects: Effects) -> None:
    """A picture or two may turn by chance."""
    misled = effects.misled_when_pasted
    if misled.after > misled.before + max(2, misled.pictures // 50):
        raise ConceptServeError(
            f"the revised model would lean on the mark more: pasting it misleads {misled.after} of "
            f"{misled.pictures} validation pictures, against {misled.before} now. Nothing was "
            "written. Give a tight box around all of the mark with --region"
        )


def warnings_about(held_out: Iterable[Effects]) -> Iterator[str]:
    splits = [vars(effects) for effects in held_out]

    def pooled(name: str) -> Count:
        return Count(*np.sum([astuple(split[name]) for split in splits], axis=0).tolist())

    misled = pooled("misled_when_pasted")
    if misled.after > max(2, misled.pictures / 10):
        yield (
            f"The mark still misleads {misled.after} of {misled.pictures} pictures. Mark another "
            "copy of it with --region, or take it off the pictures and train again."
        )
    marked, plain = pooled("right_with_mark"), pooled("right_without_mark")
    if marked.before - marked.after > max(2, marked.pictures / 3):
        yield (
            f"Of {marked.pictures} pictures with the mark, {marked.after} are now right, from "
            f"{marked.before}. The model had learned little else about them. Training again on "
            "pictures without the mark may do better."
        )
    if plain.before - plain.after > max(2, plain.pictures / 20):
        yield (
            f"Of {plain.pictures} pictures without the mark, {plain.after} are now right, from "
            f"{plain.before}. Check that the mark holds nothing that the model needs."
        )
