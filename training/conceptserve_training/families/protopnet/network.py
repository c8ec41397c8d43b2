"""What every protopnet shares: prototypes copied from training patches, and a linear head."""

import math
from abc import abstractmethod
from collections import Counter
from typing import ClassVar

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from torch import Tensor, nn

from conceptserve.bundle.manifest import ConceptSpec, ImageSpec
from conceptserve_training.data.dataset import Grounding
from conceptserve_training.families.protopnet.recipe import ProtoPNetRecipe
from conceptserve_training.family import Evidence, Family, Task
from conceptserve_training.fitting.sparse_head import fit_sparse_head
from conceptserve_training.grounding import EXEMPLARS_PER_CONCEPT
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.inputs.images.marked_cells import marked_cells
from conceptserve_training.networks.distances import warn_of_collapse
from conceptserve_training.networks.trunks import PooledBackbone, Trunk

_SAME_PATCH = 0.15  # of the median distance between prototypes; a cosine of about 0.98


class PrototypeNetwork(Family):
    name = "protopnet"
    input_kinds: ClassVar[tuple[str, ...]] = ("image",)
    tasks = ("classification",)  # each prototype belongs to a class
    takes_weights = False
    recipe_type = ProtoPNetRecipe
    recipe: ProtoPNetRecipe

    owners: Tensor  # prototypes: each one's class
    sources: Tensor  # prototypes × 2: the training example and patch that each was copied from
    head: Tensor  # classes × prototypes
    bias: Tensor

    def __init__(self, task: Task, recipe: ProtoPNetRecipe) -> None:
        assert isinstance(task.spec, ImageSpec)
        recipe = recipe.model_copy(update={"backbone": recipe.backbone_for(task.spec)})
        super().__init__(task, recipe)
        self.cosine = recipe.similarity == "cosine"
        self.backbone = recipe.new_backbone(task.spec)
        self.caches_features = self.backbone.frozen_is_costly

    def _start(self, owners: Tensor, depth: int) -> None:
        """Gives each of the `owners` a random prototype."""
        classes, shape = len(self.task.classes), (len(owners), depth)
        start = F.normalize(torch.randn(shape), dim=1) if self.cosine else torch.rand(shape)
        self.prototypes = nn.Parameter(start)
        self.register_buffer("owners", owners)
        self.register_buffer("sources", torch.zeros(len(owners), 2, dtype=torch.long))
        own, each = self._owned_by(torch.arange(classes)), int(owners.bincount().max())
        self.register_buffer("head", own * 10 / each if self.cosine else torch.where(own, 1, -0.5))
        self.register_buffer("bias", torch.zeros(classes))

    def load_pretrained(self) -> None:
        self.backbone.load_pretrained()

    def encode(self, raw: Tensor) -> Tensor:
        return self.backbone.frozen(raw)

    @abstractmethod
    def embed(self, patches: Tensor, summary: Tensor) -> Tensor:
        """The backbone's N × patches × width to the prototypes' space, N × patches × depth."""

    @abstractmethod
    def _closeness(self, patches: Tensor, summary: Tensor) -> Tensor: ...

    @abstractmethod
    def _activation(self, closeness: Tensor) -> Tensor: ...

    def embedded(self, x: Tensor) -> Tensor:
        return self.embed(*self.backbone.patches_and_summary(x))

    def closeness(self, x: Tensor) -> Tensor:
        """N × prototypes × patches: the cosine, or minus the squared distance."""
        return self._closeness(*self.backbone.patches_and_summary(x))

    def evidence(self, x: Tensor) -> Evidence:
        patches, summary = self.backbone.patches_and_summary(x)
        maps = self._activation(self._closeness(patches, summary))
        return Evidence(
            activations=maps.amax(2),
            relevances=self.head[None],
            bias=self.bias,
            # With the operations in this order, the graph copies the maps only once.
            patch_similarities=maps.mT.unflatten(1, self.backbone.grid).permute(0, 3, 1, 2),
            features=torch.cat([summary, patches.mean(1)], dim=1),
        )

    def _start_at_clusters(self, label: int, patches: Tensor) -> None:
        if not len(patches):  # a fold may lack a rare class, whose prototypes the push then drops
            return
        points = patches.unique(dim=0).cpu().numpy()
        slots = (self.owners == label).nonzero()[: len(points), 0]
        clusters = KMeans(len(slots), random_state=self.recipe.seed).fit(points)
        self.prototypes[slots] = torch.from_numpy(clusters.cluster_centers_).to(patches)

    @torch.no_grad()
    def push(self, feed: Feed) -> str:
        """Replaces each prototype by a patch of an unaugmented training image of its class.

        The search is exhaustive, and finds the closest assignment that uses no image twice. Images
        with a mask are used first, and only inside it.
        """
        best, patches = self._best_matches(feed)
        marked = self._marked(feed)
        for image in marked.any(1).nonzero().cpu():
            closeness = self.closeness(feed.take("train", image))
            best[image], patches[image] = closeness.where(marked[image, None], -math.inf).max(2)
        best += (best.max() - best.min()) * marked.any(1, keepdim=True)
        labels, pushed = feed.labels("train"), torch.zeros_like(self.owners, dtype=torch.bool)
        for label in self.owners.unique():
            slots = (self.owners == label).nonzero()[:, 0]
            images = (labels == label).nonzero()[:, 0]
            rows, columns = linear_sum_assignment(best[images][:, slots].cpu(), maximize=True)
            slots, images = slots[columns], images[rows]
            self.sources[slots] = torch.stack([images, patches[images, slots]], dim=1)
            pushed[slots] = True
        self._keep(pushed)  # a class with few images has that many prototypes
        self.reanchor(feed)
        sample = self.embedded(feed.take("train", feed.sample("train", 16)))
        remedy = "Lower `cluster` or `learning_rate`, or use a pretrained backbone."
        warn_of_collapse(self.prototypes, sample.flatten(0, 1), remedy)
        # Merge prototypes that converged on one part, and so copied nearly identical patches.
        distances = torch.cdist(self.prototypes.double(), self.prototypes.double())
        same = distances.fill_diagonal_(0) <= _SAME_PATCH * distances.median()
        first = (same & self._owned_by(self.owners)).int().argmax(1)
        self.head = torch.zeros_like(self.head).index_add(1, first, self.head)
        self._keep(first == torch.arange(len(first), device=first.device))
        return f"{len(self.owners)} prototypes"

    @torch.no_grad()
    def reanchor(self, feed: Feed) -> None:
        for slot, (image, patch) in enumerate(self.sources):
            x = feed.take("train", image[None])
            self.prototypes[slot] = self.embedded(x)[0, patch]

    def _training_activations(self, feed: Feed) -> tuple[Tensor, Tensor]:
        """With their labels, in every view."""
        views = range(feed.views)
        found = [feed.collect("train", lambda x: self.evidence(x).activations, v) for v in views]
        return torch.cat(found), feed.labels("train").repeat(feed.views)

    def _fitted_head(
        self, feed: Feed, x: Tensor, labels: Tensor, penalties: Tensor, signed: bool | Tensor
    ) -> tuple[Tensor, Tensor]:
        """The bias undoes the classes' weights, so that the probabilities stay calibrated."""
        weights = self._class_weights(feed)
        head, bias = fit_sparse_head(
            x,
            labels,
            penalties,
            signed=signed,
            target=self.target,
            weights=weights[labels] if self.recipe.balance else None,
        )
        return head, bias - self.target.centred(weights.log())

    def _class_weights(self, feed: Feed) -> Tensor:
        """In proportion to frequency ** −balance. Their mean over the examples is 1."""
        counts = feed.labels("train").bincount(minlength=len(self.task.classes)).clamp(min=1)
        weights = counts.float() ** -self.recipe.balance
        return weights * counts.sum() / (weights * counts).sum()

    def _balanced_sample(self, feed: Feed, most: int) -> Tensor:
        """Training examples, with an equal part of `most` allowed to each class."""
        labels, classes = feed.labels("train").cpu(), len(self.task.classes)
        members = [(labels == label).nonzero()[:, 0] for label in range(classes)]
        each = max(most // classes, 5)
        return torch.cat([indices[torch.randperm(len(indices))[:each]] for indices in members])

    def _marked(self, feed: Feed) -> Tensor:
        examples = feed.dataset.splits["train"].examples
        return marked_cells(self.recipe.masks, examples, self.backbone.grid).to(self.device)

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        seen: Counter[str] = Counter()
        concepts = []
        lowest, highest = (-1, 1) if self.cosine else (0, math.log(1e4))
        for owner in (self.task.classes[label] for label in self.owners.tolist()):
            seen[owner] += 1
            concepts.append(
                ConceptSpec(
                    name=f"{owner} #{seen[owner]}",
                    group=owner,
                    measure="similarity",
                    lowest=lowest,
                    highest=highest,
                )
            )
        return concepts

    def ground(self, feed: Feed) -> list[list[Grounding]]:
        """Each prototype's source, then its nearest patches in other training images."""
        best, patches = self._best_matches(feed)
        similarity = self._activation(best.T).T
        nearest = best.topk(min(EXEMPLARS_PER_CONCEPT, len(best)), dim=0).indices.T.tolist()
        groundings = []
        for slot, (source, patch) in enumerate(self.sources.tolist()):
            others = [(i, int(patches[i, slot])) for i in nearest[slot] if i != source]
            groundings.append(
                [
                    Grounding(example=i, patch=p, activation=float(similarity[i, slot]))
                    for i, p in [(source, patch), *others][:EXEMPLARS_PER_CONCEPT]
                ]
            )
        return groundings

    def probe_features(self, x: Tensor) -> Tensor:
        """Of the whole input, so that the gap to the probe is the cost of explaining by parts."""
        return self.backbone.pooled(x)

    def new_trunk(self) -> Trunk:
        assert isinstance(self.task.spec, ImageSpec)
        return PooledBackbone(self.task.spec, self.recipe)

    def diagnose(self, feed: Feed) -> dict[str, float]:
        border = torch.ones(self.backbone.grid, device=self.sources.device)
        border[1:-1, 1:-1] = 0
        return {
            "terms_per_class": self._terms_per_class(),
            "border_prototype_share": float(border.flatten()[self.sources[:, 1]].mean()),
        }

    @torch.no_grad()
    def _best_matches(self, feed: Feed) -> tuple[Tensor, Tensor]:
        """Training images × prototypes: the closeness of the best patch, and which patch it is."""
        matches = feed.collect("train", lambda x: torch.stack(self.closeness(x).max(2), dim=2))
        return matches[..., 0], matches[..., 1].long()

    def _owned_by(self, labels: Tensor) -> Tensor:
        return labels[:, None] == self.owners

    def _keep(self, kept: Tensor) -> None:
        self.prototypes = nn.Parameter(self.prototypes[kept], requires_grad=False)
        self.owners, self.sources = self.owners[kept], self.sources[kept]
        self.head = self.head[:, kept]

    def _terms_per_class(self) -> float:
        return float(self.head.count_nonzero()) / len(self.head)
