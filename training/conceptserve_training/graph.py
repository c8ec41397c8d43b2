"""A trained model as an ONNX graph whose outputs are its explanation."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from conceptserve.bundle import manifest
from conceptserve_training.family import Family
from conceptserve_training.novelty import Novelty
from conceptserve_training.onnx_export import to_onnx
from conceptserve_training.precision.lowering import inline_lowered


class ServedGraph(nn.Module):
    """Raw inputs to the bundle's outputs, by name."""

    def __init__(self, model: Family, novelty: Novelty) -> None:
        super().__init__()
        self.model, self.novelty = model, novelty
        self.eval()

    def forward(self, raw: Tensor) -> dict[str, Tensor]:
        model = self.model
        evidence = model.calibrated(model.evidence(model.encode(raw)))
        outputs = {
            manifest.LOGITS: model.logits(evidence),
            manifest.ACTIVATIONS: evidence.activations,
            manifest.RELEVANCES: evidence.relevances,
            manifest.BIAS: evidence.bias,
            manifest.NOVELTY: self.novelty(raw, evidence),
        }
        if evidence.patch_similarities is not None:
            outputs[manifest.PATCH_SIMILARITIES] = evidence.patch_similarities
        if evidence.embedding is not None:
            outputs[manifest.EMBEDDING] = evidence.embedding
        if evidence.exemplar_distances is not None:
            outputs[manifest.EXEMPLAR_DISTANCES] = evidence.exemplar_distances
        return outputs

    @torch.no_grad()
    def run(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self(torch.from_numpy(raw))
        return {name: output.detach().numpy() for name, output in outputs.items()}

    def write_onnx(self, path: Path, pair: np.ndarray) -> None:
        """`pair` is a batch of two."""
        graph = to_onnx(self, pair, self.model.task.spec.tensor_name, list(self.run(pair)))
        inline_lowered(graph, self)
        onnx.save(graph, path)
