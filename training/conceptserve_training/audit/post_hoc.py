"""Captum's methods on the same model, each giving one number for each region of an input.

All work on a vector that says how much of each region is kept, so they answer the same question.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from captum._utils.models.linear_model import SkLearnRidge
from captum.attr import IntegratedGradients, KernelShap, Lime, Saliency
from torch import Tensor

from conceptserve.bundle.manifest import LOGITS, MODEL_FILE
from conceptserve.bundle.replay import REPLAY_TOLERANCES
from conceptserve_training.audit.subject import Subject
from conceptserve_training.audit.torch_graph import TorchGraph
from conceptserve_training.inputs.regions import Regions

Method = Callable[[np.ndarray, int], np.ndarray]  # of an input and a class

SAMPLING = ("lime", "kernel_shap")  # they draw from PyTorch's random state


class PostHoc:
    def __init__(self, subject: Subject, regions: Regions, is_used: bool = True) -> None:
        self._subject, self._regions = subject, regions
        self._whole = torch.ones(1, regions.count)
        self.samples = 40 if subject.kind.is_large else min(max(5 * regions.count, 200), 1000)
        self.steps = 8 if subject.kind.is_large else 50
        self.methods: dict[str, Method] = {"lime": self.lime, "kernel_shap": self.kernel_shap}
        self.why_no_gradients = self._load_graph() if is_used else None
        if not self.why_no_gradients:
            self.methods["input_gradients"] = self.input_gradients
            self.methods["integrated_gradients"] = self.integrated_gradients

    def lime(self, x: np.ndarray, label: int) -> np.ndarray:
        # Ridge, as in the original. Captum's lasso gives all zeros if the logits vary little.
        return self._sample(Lime(self._served(x), SkLearnRidge()), label)

    def kernel_shap(self, x: np.ndarray, label: int) -> np.ndarray:
        return self._sample(KernelShap(self._served(x)), label)

    def input_gradients(self, x: np.ndarray, label: int) -> np.ndarray:
        """The gradient times the input's difference from a blank one."""
        whole = self._whole.clone().requires_grad_()
        return self._without_categories(
            Saliency(self._differentiable(x)).attribute(whole, label, abs=False)
        )

    def integrated_gradients(self, x: np.ndarray, label: int) -> np.ndarray:
        batch = 2 if self._subject.kind.is_large else self.steps
        method = IntegratedGradients(self._differentiable(x))
        return self._without_categories(
            method.attribute(self._whole, 0, label, n_steps=self.steps, internal_batch_size=batch)
        )

    def _sample(self, method: Lime, label: int) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # Captum warns of its own defaults
            weights = method.attribute(
                self._whole, 0, label, n_samples=self.samples, perturbations_per_eval=self.samples
            )
        attribution: np.ndarray = weights[0].numpy()
        return attribution

    def _served(self, x: np.ndarray) -> Callable[[Tensor], Tensor]:
        def logits(kept: Tensor) -> Tensor:
            inputs = self._regions.keeping(x, kept.numpy() > 0.5)
            return torch.from_numpy(self._subject.margins(self._subject.run(inputs)[LOGITS]))

        return logits

    def _differentiable(self, x: np.ndarray) -> Callable[[Tensor], Tensor]:
        """Logits as a differentiable function of what is kept. Categories are always kept."""
        regions, whole = self._regions, torch.tensor(x, dtype=torch.float32)
        removable = (whole - torch.tensor(regions.blank)) * torch.tensor(
            regions.continuous[regions.index]
        )
        index = torch.from_numpy(regions.index)
        return lambda kept: self._subject.margins(
            self._graph(whole - (1 - kept[:, index]) * removable)
        )

    def _without_categories(self, attribution: Tensor) -> np.ndarray:
        return np.where(self._regions.continuous, attribution[0].detach().numpy(), np.nan)

    def _load_graph(self) -> str | None:
        """Returns the reason why the gradient methods can't be used, if there is one."""
        subject = self._subject
        if (precision := subject.bundle.manifest.precision) != "float32":
            return f"its backbone is in {precision}; audit the float32 export for these"
        expected = subject.margins(subject.outputs[LOGITS][:1])[0]
        whole = self._whole.clone().requires_grad_()
        try:
            self._graph = TorchGraph(subject.bundle.path / MODEL_FILE)
            logits = self._differentiable(subject.data.inputs[0])(whole)[0]
        except Exception as error:  # a user's own family may export any graph
            return f"its graph can't be run in PyTorch: {error}"
        gap = np.abs(logits.detach().numpy() - expected).max()
        if not gap <= REPLAY_TOLERANCES["float32"] * max(1, np.abs(expected).max()):
            return f"its graph's logits are off by {gap:.2g} in PyTorch"
        if not logits.requires_grad or not self._regions.continuous.any():
            return "its logits change in steps, and have no gradient"
        return None
