"""A new head for an exported graph, fitted to the concepts that stay enabled."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
import torch
from scipy.optimize import Bounds, minimize

from conceptserve.bundle.manifest import ACTIVATIONS, BIAS, LOGITS, RELEVANCES, Manifest
from conceptserve.tables.cells import canonical_label
from conceptserve_training.exporting.graph_editing import append_steps
from conceptserve_training.fitting.sparse_head import fit_sparse_head
from conceptserve_training.targets.target import Target


class Sample(NamedTuple):
    activations: np.ndarray  # N × concepts
    relevances: np.ndarray  # (N or 1) × classes × concepts, of the old head
    labels: np.ndarray
    weights: np.ndarray | None = None

    def label_tensors(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        weights = None if self.weights is None else torch.from_numpy(self.weights)
        return torch.from_numpy(self.labels), weights


@dataclass(frozen=True)
class Head:
    """`weights` are fixed relevances (classes × concepts), or gains on varying ones (concepts).

    Its logits are those that are served, so a number is in the label's units.
    """

    weights: np.ndarray
    bias: np.ndarray

    def logits(self, sample: Sample) -> np.ndarray:
        if self.weights.ndim == 2:
            terms = sample.activations @ self.weights.T
        else:
            terms = np.einsum("nck,nk->nc", sample.relevances, sample.activations * self.weights)
        logits: np.ndarray = (terms + self.bias).astype(np.float32)
        return logits

    def relevances(self, sample: Sample) -> np.ndarray:
        return self.weights[None] if self.weights.ndim == 2 else sample.relevances * self.weights

    def with_temperature(self, temperature: float) -> "Head":
        return Head(self.weights / temperature, self.bias / temperature)

    def append_to(self, model: onnx.ModelProto) -> onnx.ModelProto:
        constants, outputs = {"bias": self.bias, "weights": self.weights}, []
        if self.weights.ndim == 2:
            constants |= {"weights": self.weights[None], "columns": self.weights.T}
            outputs = [f"float{[1, *self.weights.shape]} {RELEVANCES}"]  # there may be new concepts
            steps = f"""
                {RELEVANCES} = Identity($weights)
                $sums = MatMul({ACTIVATIONS}, $columns)"""
        else:
            steps = f"""
                {RELEVANCES} = Mul($former_{RELEVANCES}, $weights)
                $sums = Einsum<equation = "nck,nk->nc">({RELEVANCES}, {ACTIVATIONS})"""
        steps += f"""
            {BIAS} = Identity($bias)
            {LOGITS} = Add($sums, $bias)"""
        values = {name: value.astype(np.float32) for name, value in constants.items()}
        return append_steps(model, steps, values, outputs)


def refit_weights(
    manifest: Manifest, target: Target, train: Sample, val: Sample, off: np.ndarray
) -> Head:
    """Keeps the old head's constraints: whether it is signed or centred, and most of its zeros."""
    old, spec = train.relevances[0], target.spec
    on = ~off
    for named in manifest.named_concepts:  # of two opposite values, only one has a weight
        on[list(named.concepts)] &= old[:, named.concepts].any(0)
    x, (labels, shares) = torch.from_numpy(train.activations[:, on]), train.label_tensors()
    was_zero, heads = torch.from_numpy(old[:, on] == 0), []
    signed: bool | torch.Tensor = bool((old < 0).any())
    penalties = [s * was_zero for s in ((1e-2, 1e-3, 1e-4) if was_zero.any() else (0,))]
    if manifest.provenance.recipe.get("normal") is not None:
        signed = torch.from_numpy(_defect_signs(manifest)[:, on])
        penalties = [torch.where(signed == 0, torch.inf, 0)]
    for penalty in penalties:
        fitted, bias = fit_sparse_head(
            x,
            labels,
            penalty,
            signed=signed,
            target=target,
            weights=shares,
            ridge=1 if manifest.named_concepts else 0.05,
        )
        weights = np.zeros_like(old)
        weights[:, on] = fitted.numpy()
        if np.allclose(old.sum(0), 0, atol=1e-4 * np.abs(old).max()):
            weights = target.centred(weights)
        heads.append(Head(weights * spec.scale, bias.numpy() * spec.scale + spec.mean))
    # A tie goes to the first, which is the sparsest.
    return max(heads, key=lambda h: target.scores(h.logits(val), val.labels)[target.score_key] or 0)


def _defect_signs(manifest: Manifest) -> np.ndarray:
    """A defect's prototype counts only for its own class, and against the normal one."""
    own = np.array([[one.group == name for one in manifest.concepts] for name in manifest.classes])
    normal = canonical_label(str(manifest.provenance.recipe["normal"]))
    names = list(map(canonical_label, manifest.classes))
    signs = own.astype(np.float32)
    signs[names.index(normal) if normal in names else ~own.any(1)] = -1  # else it is in the rest
    return signs


def refit_gains(target: Target, train: Sample, off: np.ndarray) -> Head:
    """For relevances that a network computes, fits one non-negative gain for each concept."""
    spec = target.spec
    terms = torch.from_numpy(train.relevances * train.activations[:, None]) / spec.scale
    (labels, shares), classes = train.label_tensors(), terms.shape[1]

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        vector = torch.tensor(point, dtype=torch.float32, requires_grad=True)
        bias, gains = vector[:classes], vector[classes:]
        loss = target.loss(terms @ gains + bias, labels, shares)
        loss = loss + (gains - 1).square().sum() / len(labels)
        return loss.item(), torch.autograd.grad(loss, vector)[0].double().numpy()

    free = np.full(classes, np.inf)
    bounds = Bounds(np.append(-free, np.zeros(len(off))), np.append(free, np.where(off, 0, np.inf)))
    start = np.append(np.zeros(classes), ~off)
    best = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    return Head(best[classes:], target.centred(best[:classes]) * spec.scale + spec.mean)
