"""A protopnet for text: "this phrase is like that phrase".

A concept is the best similarity between any phrase of the text and one prototype, which is an exact
copy of a training phrase. It is a weighted mean of the cosines of the phrases' two halves.

The encoder is tuned together with the prototypes. A second loss classifies by the words' half of
each phrase alone, so that a prototype's own words suit its class. The prototypes are then copied
from the training texts, and the head is fitted to the copies. Its weights are never negative.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from conceptserve.bundle.manifest import ConceptSpec
from conceptserve.errors import InvalidInputError
from conceptserve_training.data.dataset import Grounding, Split
from conceptserve_training.families.protopnet.recipe import ProtoPNetRecipe
from conceptserve_training.family import Evidence, Stage, Task, TrunkFamily
from conceptserve_training.fitting.sparse_head import fit_sparse_head
from conceptserve_training.grounding import top_groundings
from conceptserve_training.inputs.feed import Batch, Feed
from conceptserve_training.networks.phrases import best_phrases, in_equal_halves
from conceptserve_training.networks.text_encoder import TextTrunk
from conceptserve_training.recipe import DescentRecipe

_INITIAL_TEXTS, _MIN_INITIAL_TEXTS = 500, 12  # in all, and of each class
_SMOOTHING = 0.1  # of the labels
_WORDS_SHARE = 0.3  # of a similarity; with more, copying the prototypes costs more accuracy
_RIDGE = 0.01  # a class's prototypes are alike, and the head needs their small differences


class TextProtoPNet(TrunkFamily):
    name = "protopnet"
    input_kinds = ("text",)
    tasks = ("classification",)
    takes_weights = False
    recipe_type = ProtoPNetRecipe
    recipe: ProtoPNetRecipe
    trunk: TextTrunk

    owners: Tensor  # prototypes: each one's class
    sources: Tensor  # prototypes: the training example that each was copied from
    head: Tensor  # classes × prototypes
    bias: Tensor

    def __init__(self, task: Task, recipe: ProtoPNetRecipe) -> None:
        if recipe.normal is not None or recipe.masks or recipe.similarity != "cosine":
            raise InvalidInputError(
                "got --normal, --masks or a similarity with text; expected pictures with those. "
                "Leave them out"
            )
        super().__init__(task, recipe)
        classes, each = len(task.classes), recipe.prototypes_per_class
        owners = torch.arange(classes).repeat_interleave(each)
        self.prototypes = nn.Parameter(torch.randn(len(owners), self.trunk.phrase_width))
        self.register_buffer("owners", owners)
        self.register_buffer("sources", torch.zeros_like(owners))
        # More classes need a wider range of logits for the right one to stand out.
        scale = 7 + 4.3 * torch.tensor(classes).log()
        self.register_buffer("head", self._owned_by(torch.arange(classes)) * scale / each)
        self.register_buffer("bias", torch.zeros(classes))

    def evidence(self, x: Tensor) -> Evidence:
        best, spans = best_phrases(self.trunk.phrases(x) @ self._prototypes().T, x)
        return Evidence(
            activations=best,
            relevances=self.head[None],
            bias=self.bias,
            token_spans=spans,
            features=self.trunk(x),
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        x, labels, width = batch.x, batch.labels, self.trunk.width
        phrases, prototypes = self.trunk.phrases(x), self._prototypes()
        best = best_phrases(phrases @ prototypes.T, x)[0]
        by_words = best_phrases(phrases[..., width:] @ prototypes[:, width:].T, x)[0] / _WORDS_SHARE
        return {
            "classification": F.cross_entropy(
                best @ self.head.T, labels, label_smoothing=_SMOOTHING
            ),
            "words": F.cross_entropy(by_words @ self.head.T, labels),
            "cluster": -best.masked_fill(~self._owned_by(labels), -1).amax(1).mean(),
        }

    def stages(self) -> Sequence[Stage]:
        recipe = self.recipe
        descent = DescentRecipe(
            epochs=recipe.joint_epochs or None,
            batch_size=recipe.batch_size,
            learning_rate=recipe.learning_rate,
        )
        losses = {"classification": 1, "words": 1, "cluster": recipe.cluster}
        joint = self.descent("joint", descent, ["prototypes"], **losses)
        epochs = 0 if recipe.joint_epochs == 0 else joint.epochs
        return [
            replace(joint, hook=self.initialise, epochs=epochs, keep_best=False),
            Stage(name="push", hook=self.push),
            Stage(name="head", hook=self.fit_head),
        ]

    @torch.no_grad()
    def initialise(self, feed: Feed) -> None:
        """Starts each class's prototypes at the centres of clusters of its phrases."""
        labels, classes = feed.labels("train").cpu(), len(self.task.classes)
        for label in labels.unique():
            members = (labels == label).nonzero()[:, 0]
            count = max(_INITIAL_TEXTS // classes, _MIN_INITIAL_TEXTS)
            parts = feed.parts("train", members[torch.randperm(len(members))[:count]])
            batches = (feed.take("train", part) for part in parts)
            points = torch.cat(list(map(self._phrases_of, batches))).unique(dim=0)
            slots = (self.owners == label).nonzero()[: len(points), 0]
            clusters = KMeans(len(slots), random_state=self.recipe.seed)
            # A few short texts may have fewer distinct phrases than their class has prototypes.
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                clusters.fit(points.cpu().numpy())
            centres = torch.from_numpy(clusters.cluster_centers_).to(points)
            self.prototypes[slots] = in_equal_halves(centres, self.trunk.width)

    @torch.no_grad()
    def push(self, feed: Feed) -> str:
        """Replaces each prototype by the nearest phrase of its class, using no text twice."""
        best, labels = self._activations(feed, "train"), feed.labels("train")
        pushed = torch.zeros_like(self.owners, dtype=torch.bool)
        for label in labels.unique():
            slots, texts = (self.owners == label).nonzero()[:, 0], (labels == label).nonzero()[:, 0]
            rows, columns = linear_sum_assignment(best[texts][:, slots].cpu(), maximize=True)
            self.sources[slots[columns]], pushed[slots[columns]] = texts[rows], True
        self._keep(pushed)  # a class with few texts has that many prototypes
        self.reanchor(feed)
        return f"{len(self.owners)} prototypes"

    @torch.no_grad()
    def reanchor(self, feed: Feed) -> None:
        before = self._prototypes()
        for slot, source in enumerate(self.sources):
            own = self._phrases_of(feed.take("train", source[None]))
            self.prototypes[slot] = own[(own @ before[slot]).argmax()]

    @torch.no_grad()
    def fit_head(self, feed: Feed) -> str:
        """Fits the head, with as strong an off-class penalty as validation accuracy allows."""
        train, val = self._activations(feed, "train"), self._activations(feed, "val")
        labels, sparsity = feed.labels("train"), self.recipe.sparsity
        off_class = ~self._owned_by(labels.new_tensor(range(len(self.task.classes))))
        heads = [
            fit_sparse_head(
                train, labels, strength * off_class, signed=False, target=self.target, ridge=_RIDGE
            )
            for strength in ((1.0, 1e-4) if sparsity is None else (sparsity,))
        ]
        if sparsity is None:  # the encoder has learned the training texts, so a fit may mislead
            heads.insert(0, (self.head, self.bias))
        scores = [self.target.validate(F.linear(val, *h), feed.labels("val"))[0] for h in heads]
        self.head, self.bias = heads[scores.index(max(scores))]  # a tie goes to the sparsest
        if self.head.any():
            self._keep(self.head.ne(0).any(0))
        return f"{self.diagnose(feed)['terms_per_class']:.1f} terms a class"

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        seen: Counter[str] = Counter()
        concepts = []
        for owner in (self.task.classes[label] for label in self.owners.tolist()):
            seen[owner] += 1
            name = f"{owner} #{seen[owner]}"
            concepts.append(
                ConceptSpec(name=name, group=owner, measure="similarity", lowest=-1, highest=1)
            )
        return concepts

    def ground(self, feed: Feed) -> list[list[Grounding]]:
        """Each prototype's source, then the training texts with its nearest phrases."""
        activations = self._activations(feed, "train")
        rank = activations.clone()
        rank[self.sources, torch.arange(len(self.sources))] = 2
        return top_groundings(activations, rank)

    def diagnose(self, feed: Feed) -> dict[str, float]:
        return {"terms_per_class": float(self.head.count_nonzero()) / len(self.head)}

    def _prototypes(self) -> Tensor:
        """Scaled so that the product with a phrase is their similarity."""
        halves, width = in_equal_halves(self.prototypes, self.trunk.width), self.trunk.width
        context, words = halves[:, :width], halves[:, width:]
        return 2 * torch.cat([(1 - _WORDS_SHARE) * context, _WORDS_SHARE * words], 1)

    def _phrases_of(self, x: Tensor) -> Tensor:
        return self.trunk.phrases(x)[x[..., -1] > 0]

    def _activations(self, feed: Feed, split: Split) -> Tensor:
        return feed.collect(split, lambda x: self.evidence(x).activations)

    def _owned_by(self, labels: Tensor) -> Tensor:
        return labels[:, None] == self.owners

    def _keep(self, kept: Tensor) -> None:
        self.prototypes = nn.Parameter(self.prototypes[kept], requires_grad=False)
        self.owners, self.sources = self.owners[kept], self.sources[kept]
        self.head = self.head[:, kept]
