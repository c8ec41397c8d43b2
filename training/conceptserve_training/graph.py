"""A trained model as an ONNX graph whose outputs are its explanation."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from conceptserve.bundle import manifest
from conceptserve_training.family import Family
from conceptserve_training.novelty import Novelty

OPSET = 20  # onnx's default is newer than ONNX Runtime accepts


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
        if (maps := evidence.patch_similarities) is not None:
            outputs[manifest.PATCH_SIMILARITIES] = maps
            # With this, boxes don't need the maps copied from a GPU.
            outputs[manifest.PEAK_PATCHES] = maps.flatten(2).argmax(2)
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
        """`pair` is a batch of two: the exporter would take a batch of one for a constant."""
        # Its warnings are about its own internals. Whether the graph is right is checked after.
        for library in ("torch.onnx", "onnxscript", "onnx_ir"):
            logging.getLogger(library).setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                self,
                (torch.from_numpy(pair),),
                input_names=[self.model.task.spec.tensor_name],
                output_names=list(self.run(pair)),
                dynamic_shapes=({0: manifest.BATCH_AXIS},),
                opset_version=OPSET,
                verbose=False,
            )
        assert program is not None
        program.model.graph.metadata_props.clear()
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        program.save(path, external_data=False)
