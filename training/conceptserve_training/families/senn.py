"""Self-explaining neural network (Alvarez-Melis and Jaakkola, 2018): f(x) = θ(x)ᵀh(x).

    loss = cross-entropy + λ‖∇f − θᵀJh‖ + ξ‖x − decode(h)‖² + λ″‖h‖₁

On a table the concepts h are the columns. On images they are the code of an autoencoder.

Departures from the paper: f is the logit, not the probability, so λ has another scale; there is a
bias; and θ is centred across classes, which changes no probability.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from conceptserve.bundle.manifest import ConceptSpec, ImageSpec, TableSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs.rows import canonical
from conceptserve_training.data.feed import Feed
from conceptserve_training.family import Evidence, Family, Grounding, Stage, Task
from conceptserve_training.networks.convolutions import ImageDecoder, ImageEncoder
from conceptserve_training.networks.scaling import TableScaling
from conceptserve_training.recipe import Recipe

_DIAGNOSED_EXAMPLES = 1000


class SennRecipe(Recipe):
    concepts: tuple[str, ...] = ()  # tables: the columns to explain by; θ still reads them all
    learned_concepts: int = Field(default=16, ge=2)  # images
    robustness: float | None = Field(default=None, ge=0)  # λ
    reconstruction: float = Field(default=10.0, ge=0)  # ξ, on the mean over pixels
    sparsity: float = Field(default=1e-3, ge=0)  # λ″
    epochs: int | None = Field(default=None, ge=1)
    batch_size: int = Field(default=64, ge=1)
    learning_rate: float = Field(default=3e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)


class Senn(Family):
    name = "senn"
    recipe_type = SennRecipe
    recipe: SennRecipe

    def __init__(self, task: Task, recipe: SennRecipe) -> None:
        super().__init__(task, recipe)
        classes = len(task.classes)
        self.concepts: ColumnConcepts | LearnedConcepts
        if isinstance(task.spec, TableSpec):
            assert isinstance(self.scaling, TableScaling)
            self.concepts = ColumnConcepts(task.spec, self.scaling.features, recipe.concepts)
            # Bounded, so that θ stays tame on a row unlike any in training.
            width = 64
            body: nn.Module = nn.Sequential(
                nn.Linear(len(self.scaling.features), width),
                nn.Tanh(),
                nn.Linear(width, width),
                nn.Tanh(),
            )
        else:
            if recipe.concepts:
                raise InvalidInputError(
                    "concepts: got column names, but on images senn learns its own; "
                    "choose how many with --set learned_concepts=N"
                )
            self.concepts = LearnedConcepts(task.spec, recipe.learned_concepts)
            width = 64
            body = ImageEncoder(task.spec, channels=8, width=width)
        # No BatchNorm anywhere: it would couple the input gradients of a batch's examples.
        output = nn.Linear(width, classes * self.concepts.count)
        nn.init.zeros_(output.weight)  # θ starts constant, and varies only where that pays
        self.relevance = nn.Sequential(body, output, nn.Unflatten(1, (classes, -1)))
        self.bias = nn.Parameter(torch.zeros(classes))

    def evidence(self, x: Tensor) -> Evidence:
        theta = self.relevance(x)  # N × classes × concepts
        return Evidence(
            activations=self.concepts(x),
            relevances=theta - theta.mean(1, keepdim=True),
            bias=self.bias - self.bias.mean(),
        )

    def losses(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x = x.detach().requires_grad_()
        evidence = self.evidence(x)
        logits = self.logits(evidence)
        # A random direction over the classes: its residual's mean square is that of the whole
        # Jacobian's, for one backward pass.
        residual = robustness_residual(x, evidence, torch.randn_like(logits))
        losses = {
            "classification": F.cross_entropy(logits, labels),
            "robustness": residual.norm(dim=1).mean(),
        }
        if isinstance(self.concepts, LearnedConcepts):
            decoded = self.concepts.decoder(evidence.activations)
            losses["reconstruction"] = F.mse_loss(decoded, x.detach())
            losses["sparsity"] = evidence.activations.abs().sum(1).mean()
        return losses

    def stages(self) -> Sequence[Stage]:
        recipe = self.recipe
        rates = dict.fromkeys(["relevance", "bias"], recipe.learning_rate)
        weights = {"classification": 1.0}
        if isinstance(self.concepts, LearnedConcepts):
            rates["concepts"] = recipe.learning_rate
            weights |= {"reconstruction": recipe.reconstruction, "sparsity": recipe.sparsity}
            robustness, steps, most_epochs = 0.005, 7500, 150
        else:
            robustness, steps, most_epochs = 0.1, 4000, 100
        weights["robustness"] = robustness if recipe.robustness is None else recipe.robustness
        epochs = min(math.ceil(steps * recipe.batch_size / self.task.examples), most_epochs)
        stage = Stage(
            name="joint",
            epochs=recipe.epochs or epochs,
            learning_rates=rates,
            loss_weights=weights,
            batch_size=recipe.batch_size,
            weight_decay=recipe.weight_decay,
            keep_best=True,
        )
        return [stage]

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        if isinstance(self.concepts, ColumnConcepts):
            return self.concepts.specs
        return super().describe_concepts(count)

    def ground(self, feed: Feed) -> list[list[Grounding]]:
        real = super().ground(feed)
        if isinstance(self.concepts, ColumnConcepts):
            return real
        images = self.concepts.synthesise(feed.collect("val", self.concepts))
        with torch.no_grad():
            activations = self.concepts(self.encode(images)).diagonal().tolist()
        return [
            [*examples, Grounding(synthetic=image, activation=activation)]
            for examples, image, activation in zip(real, images, activations, strict=True)
        ]

    def probe_features(self, x: Tensor) -> Tensor:
        hidden: Tensor = (
            self.concepts.encoder(x) if isinstance(self.concepts, LearnedConcepts) else x
        )
        return hidden

    def diagnose(self, feed: Feed) -> dict[str, float]:
        """Two signs of θ doing the work that the explanation credits to the concepts."""
        random = torch.Generator().manual_seed(self.recipe.seed)
        chosen = torch.randperm(len(feed.labels("val")), generator=random)[:_DIAGNOSED_EXAMPLES]
        x, labels = feed.take("val", chosen).requires_grad_(), feed.labels("val")[chosen]
        with torch.enable_grad():
            evidence = self.evidence(x)
            logits = self.logits(evidence)
            predicted = F.one_hot(logits.argmax(1), logits.shape[1]).float()
            residual = robustness_residual(x, evidence, predicted).detach()
            (gradient,) = torch.autograd.grad(logits, x, predicted)
        # The order is random, so each example's θ meets a random other example's concepts.
        shuffled = Evidence(
            activations=evidence.activations.roll(1, dims=0),
            relevances=evidence.relevances,
            bias=evidence.bias,
        )
        share = residual.norm(dim=1) / gradient.flatten(1).norm(dim=1).clamp(min=1e-12)
        right = self.logits(shuffled).argmax(1) == labels
        return {
            "val_relevance_gradient_share": float(share.mean()),
            "val_shuffled_concepts_accuracy": float(right.float().mean()),
        }


def robustness_residual(x: Tensor, evidence: Evidence, direction: Tensor) -> Tensor:
    """∇f − θᵀJh for f = direction · logits, N × inputs. By the product rule it is (Jθ)ᵀh."""
    weights = direction[:, :, None] * evidence.activations[:, None]  # N × classes × concepts
    (residual,) = torch.autograd.grad(evidence.relevances, x, weights, create_graph=True)
    return residual.flatten(1)


class ColumnConcepts(nn.Module):
    """The scaled features of all columns, or of those named."""

    indices: Tensor

    def __init__(self, table: TableSpec, features: list[ConceptSpec], names: Sequence[str]) -> None:
        super().__init__()
        columns = {canonical(column.name): index for index, column in enumerate(table.columns)}
        for name in names:
            if canonical(name) not in columns:
                expected = listed((column.name for column in table.columns), name)
                raise InvalidInputError(f"concepts: got {quoted(name)}; expected one of {expected}")
        wanted = {columns[canonical(name)] for name in names or columns}
        indices = [index for index, feature in enumerate(features) if feature.column in wanted]
        self.specs = [features[index] for index in indices]
        self.count = len(indices)
        self.register_buffer("indices", torch.tensor(indices))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.indices)


class LearnedConcepts(nn.Module):
    """An autoencoder's code. It is never negative, so a concept is either present or absent."""

    def __init__(self, spec: ImageSpec, count: int) -> None:
        super().__init__()
        self.count = count
        self.encoder = ImageEncoder(spec, channels=24, width=128)
        self.code = nn.Sequential(nn.Linear(128, count), nn.Softplus(beta=4))
        self.decoder = ImageDecoder(spec, count)

    def forward(self, x: Tensor) -> Tensor:
        code: Tensor = self.code(self.encoder(x))
        return code

    def synthesise(self, codes: Tensor) -> Tensor:
        """For each concept, a uint8 image that maximises it minus the mean of the others.

        The ascent moves the decoder's input, within the range of real `codes`. Moving the pixels
        themselves gives noise that means something only to the network.
        """
        ceiling = codes.amax(0).clamp(min=1e-6)
        own = torch.eye(self.count, device=codes.device)
        aim = own - (1 - own) / (self.count - 1)
        # As a share of each ceiling, starting from the mean code of the concept's best examples.
        best = codes.topk(min(10, len(codes)), dim=0).indices
        position = (codes[best].mean(0) / ceiling).requires_grad_()
        optimizer = torch.optim.Adam([position], lr=0.01, maximize=True)
        with torch.enable_grad():
            for _ in range(30):
                optimizer.zero_grad()
                activations = self(self.decoder(position * ceiling))
                (activations * aim).sum().backward(inputs=[position])
                optimizer.step()
                position.data.clamp_(0, 1)
        images: Tensor = self.decoder(position.detach() * ceiling).detach()
        return (255 * images).round().byte().permute(0, 2, 3, 1)
