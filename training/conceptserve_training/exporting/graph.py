"""A trained model as an ONNX graph whose outputs are its explanation."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from conceptserve.bundle import manifest
from conceptserve_training.exporting.novelty import Novelty
from conceptserve_training.exporting.onnx_export import opset_for, to_onnx
from conceptserve_training.exporting.precision.conversion import inline_converted
from conceptserve_training.family import Family


class ServedGraph(nn.Module):
    """Maps raw inputs to the bundle's outputs, by name."""

    def __init__(self, model: Family, novelty: Novelty) -> None:
        super().__init__()
        self.model, self.novelty = model, novelty
        self.eval()

    def forward(self, raw: Tensor) -> dict[str, Tensor]:
        model = self.model
        evidence = model.calibrated(model.evidence(model.encode(raw)))
        spans = evidence.token_spans
        outputs = {
            manifest.LOGITS: model.logits(evidence),
            manifest.ACTIVATIONS: evidence.activations,
            manifest.RELEVANCES: evidence.relevances,
            manifest.BIAS: evidence.bias,
            manifest.NOVELTY: self.novelty(raw, evidence),
            manifest.PATCH_SIMILARITIES: evidence.patch_similarities,
            manifest.TOKEN_SPANS: None if spans is None else spans.int(),
            manifest.EMBEDDING: evidence.embedding,
            manifest.EXEMPLAR_DISTANCES: evidence.exemplar_distances,
        }
        return {name: output for name, output in outputs.items() if output is not None}

    @torch.no_grad()
    def run(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self(torch.from_numpy(raw))
        return {name: output.detach().numpy() for name, output in outputs.items()}

    def write_onnx(self, path: Path, pair: np.ndarray) -> None:
        """`pair` is a batch of two inputs to trace the model with."""
        spec, axes = self.model.task.spec, [manifest.BATCH_AXIS]
        if spec.varies_in_length:  # the exporter would treat a size of one as constant
            axes += manifest.LENGTH_AXES
            pair = np.pad(pair, [(0, 0), (0, 2), (0, 0)])[:, :3, : spec.shape[1]]
            pair = np.pad(pair, [(0, 0), (0, 0), (0, spec.shape[1] - pair.shape[2])])
        outputs = list(self.run(pair))
        graph = to_onnx(self, pair, spec.tensor_name, outputs, opset_for(self.model), axes)
        inline_converted(graph, self)
        onnx.save(graph, path)
