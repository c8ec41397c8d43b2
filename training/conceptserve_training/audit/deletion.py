"""Whether a highlighted passage matters more to the model than another of the same length.

A transformer's token has seen the whole text, so its place alone proves nothing. The passage is
therefore deleted from the text itself, and the model reads what remains.
"""

import unicodedata
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import ACTIVATIONS, LOGITS, TOKEN_SPANS
from conceptserve.inputs.texts import TokenizedText
from conceptserve_training.audit.intervals import Estimate, estimate
from conceptserve_training.audit.subject import Subject
from conceptserve_training.data.ragged_array import RaggedArray
from conceptserve_training.evaluation.outputs import Inputs

Span = tuple[int, int]  # in code points

_SHOWN = 8
_NOISE = 1e-5  # relative, between two runs of one text


@dataclass(frozen=True)
class Drops:
    highlighted: Estimate
    random: Estimate
    difference: Estimate  # the first minus the second, text by text
    matters_more: Estimate  # the share of texts in which the first is larger; a tie is not


@dataclass(frozen=True)
class Deleted:
    example: int  # its place in the audit's sample
    concept: int
    highlighted: Span
    random: Span
    highlighted_drop: float  # of the answer
    random_drop: float


@dataclass(frozen=True)
class DeletionFigures:
    examples: int
    too_short: int  # texts that were passed over, since no other passage of that length fits
    mean_words: float  # in a passage
    activation: Drops  # of the decisive term; a rise, if its passage shows the opposite value
    # The predicted class's probability. For a number, how far it moves back towards the bias.
    answer: Drops
    shown: list[Deleted]


class _Trial(NamedTuple):
    example: int
    concept: int
    highlighted: Span
    random: Span
    words: int


def measure_deletion(subject: Subject) -> DeletionFigures | None:
    """None if no text has both a highlighted passage and room for another."""
    trials, too_short = _trials(subject)
    if not trials:
        return None
    examples, concepts = np.array([trial[:2] for trial in trials]).T
    outputs = subject.run(_shortened(subject, trials), "audit: deletion")

    def answers(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
        means = subject.target.means(logits.astype(np.float64))
        own = means[np.arange(len(rows)), subject.explained[rows]]
        signed: np.ndarray = own * subject.directions[rows]
        return signed

    before = subject.activations[examples, concepts].astype(np.float64)
    after = outputs[ACTIVATIONS][np.arange(2 * len(trials)), concepts.repeat(2)]
    signs = np.where(subject.found[examples, concepts], 1, -1)
    activation = (before[:, None] - after.reshape(-1, 2)) * signs[:, None]
    whole = answers(subject.outputs[LOGITS][examples], examples)
    rest = answers(outputs[LOGITS], examples.repeat(2)).reshape(-1, 2)
    answer, sizes = whole[:, None] - rest, np.abs(rest)
    # Near 0 or 1, a real change in the logits moves a probability very little.
    scales = (sizes * (1 - sizes)).max(1) if subject.target.has_probabilities else sizes.max()
    return DeletionFigures(
        examples=len(trials),
        too_short=too_short,
        mean_words=float(np.mean([trial.words for trial in trials])),
        activation=_compared(activation, np.abs(before).max()),
        answer=_compared(answer, scales),
        shown=[
            Deleted(one.example, one.concept, one.highlighted, one.random, *drops)
            for one, drops in zip(trials[:_SHOWN], answer.tolist(), strict=False)
            if subject.shows_data
        ],
    )


def _trials(subject: Subject) -> tuple[list[_Trial], int]:
    """Also counts the texts that were too short."""
    usual = int(np.clip(subject.kind.audited_examples // 5, 60, 1000))
    wanted, random = subject.count(usual, usual), np.random.default_rng(0)
    spans, trials, too_short = subject.outputs[TOKEN_SPANS], list[_Trial](), 0
    examples, concepts = _decisive_terms(subject)
    for example, concept in zip(examples.tolist(), concepts.tolist(), strict=True):
        text = subject.kind.tokenized(subject.data.examples[example])
        if not text or not (highlighted := text.passage(*spans[example, concept].tolist())):
            continue
        others, words = passages_like(text, highlighted)
        if not others:
            too_short += 1
            continue
        other = others[random.integers(len(others))]
        trials.append(_Trial(example, concept, highlighted, other, words))
        if len(trials) == wanted:
            break
    return trials, too_short


def _decisive_terms(subject: Subject) -> tuple[np.ndarray, np.ndarray]:
    """The examples in which a term with a passage favours the answer, and the largest such term.

    A low activation counts only for a concept with two values, where it means the other one.
    """
    spans, is_either = subject.outputs[TOKEN_SPANS], np.zeros(len(subject.in_use), bool)
    for named in subject.manifest.named_concepts:
        is_either[list(named.concepts)] = len(named.values) == 2
    support = subject.contributions * subject.directions[:, None].astype(np.float32)
    support *= (spans[..., 0] <= spans[..., 1]) & (subject.found | is_either)
    examples = np.flatnonzero(support.max(1) > 0)
    return examples, support[examples].argmax(1)


def passages_like(text: TokenizedText, passage: Span) -> tuple[list[Span], int]:
    """Every passage outside this one that has as many words, and that number.

    Words come from the tokenizer, since not every language puts spaces between them. Punctuation
    counts only if the passage has nothing else.
    """
    pieces: list[Span] = []
    for start, end in sorted({s for i in range(text.tensor.size) if (s := text.passage(i, i))}):
        if pieces and start < pieces[-1][1]:  # parts of one very long word
            start, last = pieces.pop()
            end = max(end, last)
        pieces.append((start, end))

    def overlaps(span: Span) -> bool:
        return span[0] < passage[1] and passage[0] < span[1]

    words = [(start, end) for start, end in pieces if not _is_punctuation(text.text[start:end])]
    words = words if any(map(overlaps, words)) else pieces
    count = sum(map(overlaps, words))
    runs = ((first[0], last[1]) for first, last in zip(words, words[count - 1 :], strict=False))
    return [run for run in runs if not overlaps(run)], count


def _is_punctuation(piece: str) -> bool:
    return all(unicodedata.category(character)[0] == "P" for character in piece)


def _shortened(subject: Subject, trials: list[_Trial]) -> Inputs:
    """Two inputs for each trial: without its highlighted passage, and without its random one."""
    inputs = []
    for trial in trials:
        example = subject.data.examples[trial.example]
        text = example.content
        assert isinstance(text, str)
        for start, end in (trial.highlighted, trial.random):
            rest = f"{text[:start].rstrip(' ')} {text[end:].lstrip(' ')}".strip(" ")
            inputs.append(subject.kind.encode(replace(example, content=rest)))
    return RaggedArray.of(inputs, subject.manifest.input.dtype)


def _compared(drops: np.ndarray, scales: np.ndarray | float) -> Drops:
    """`drops` is texts × (highlighted, random). A gap that is tiny beside `scales` is a tie."""
    highlighted, random = drops.T
    gaps = highlighted - random
    gaps[np.abs(gaps) <= _NOISE * scales] = 0
    return Drops(*map(estimate, (highlighted, random, gaps, gaps > 0)))
