"""Concept labels that a pretrained model makes, by scoring each example against each phrase."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from conceptserve_training.data.concepts import Vocabulary
from conceptserve_training.data.dataset import Dataset, Encoded, Split
from conceptserve_training.inputs.registry import input_kind

_MIN_TO_CENTRE = 8  # phrases; with fewer, centring would make each the opposite of the others


def add_phrase_labels(
    dataset: Dataset, vocabulary: Vocabulary, labeller: str, device: str
) -> Dataset:
    """Labels the training and validation splits. Nothing needs such labels of the test split."""
    phrases = [concept.name for concept in vocabulary.concepts]
    train, val = dataset.splits["train"], dataset.splits["val"]
    examples = [*train.examples, *val.examples]
    scores = input_kind(dataset.spec).phrase_scores(examples, phrases, labeller, device)
    labels = soft_labels(scores, len(train))
    splits: dict[Split, Encoded] = {
        "train": replace(train, concepts=labels[: len(train)]),
        "val": replace(val, concepts=labels[len(train) :]),
    }
    return replace(dataset, splits=dataset.splits | splits)


def soft_labels(scores: np.ndarray, train: int) -> np.ndarray:
    """Examples × phrases: about the share of the first `train` examples that score lower.

    A raw score has no threshold for yes that holds across phrases, so only its place among the
    training examples is used.
    """
    if scores.shape[1] >= _MIN_TO_CENTRE:  # a clear, typical photo scores high for every phrase
        scores = scores - scores.mean(1, keepdims=True)
    mean, spread = scores[:train].mean(0), scores[:train].std(0)
    labels: np.ndarray = ndtr((scores - mean) / spread.clip(min=1e-6)).astype(np.float32)
    return labels
