"""Replacing a model's backbone with one that ONNX Runtime runs at a lower precision.

The rest of the export then sees the same features as the server will. So the prototypes, exemplars,
novelty scores and checks all belong to the lower-precision model. The head stays in float32.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.compose
import onnxruntime as ort
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import Tensor, nn

from conceptserve.bundle.manifest import Precision
from conceptserve.errors import InvalidInputError
from conceptserve.runtime.cores import usable_cores
from conceptserve.runtime.sessions import session_options
from conceptserve_training.exporting.onnx_export import opset_for, to_onnx
from conceptserve_training.exporting.precision.int8 import to_int8
from conceptserve_training.family import Family
from conceptserve_training.networks.backbone import Backbone

_DOMAIN = "conceptserve"


def convert_backbones(model: Family, precision: Precision, images: np.ndarray) -> None:
    """Changes `model`, which must be on the CPU. `images` are a sample of the training data."""
    found = list(_networks(model))
    seen = _inputs_of([network for *_, network in found], model, images)
    if not seen:
        raise InvalidInputError(
            f"precision: got {precision}, but this {model.name} has no image backbone, and its "
            "head always stays float32; leave it out"
        )
    opset = opset_for(model)  # one for all, since they become parts of one graph
    converted: dict[nn.Module, nn.Module] = {}
    for index, (network, samples) in enumerate(seen.items()):
        if isinstance(network, Backbone):
            whole = ConvertedNetwork(
                f"Network{index}", _EndToEnd(network), samples, precision, opset
            )
            converted[network] = _ConvertedBackbone(network, whole)
        else:
            converted[network] = ConvertedNetwork(
                f"Network{index}", network, samples, precision, opset
            )
    for parent, name, network in found:
        setattr(parent, name, converted.get(network, network))


def inline_converted(graph: onnx.ModelProto, model: nn.Module) -> None:
    """Puts each converted network's nodes where the exporter left a placeholder for it."""
    networks = {
        part.name: part.graph for part in model.modules() if isinstance(part, ConvertedNetwork)
    }
    for place, node in reversed(list(enumerate(graph.graph.node))):
        if node.domain == _DOMAIN:
            inner = onnx.compose.add_prefix(networks[node.op_type], f"{node.name}/").graph
            ends = {inner.input[0].name: node.input[0], inner.output[0].name: node.output[0]}
            del graph.graph.node[place]
            for offset, step in enumerate(inner.node):
                for names in (step.input, step.output):
                    names[:] = [ends.get(name, name) for name in names]
                graph.graph.node.insert(place + offset, step)
            graph.graph.initializer.extend(inner.initializer)
    for place, opset in reversed(list(enumerate(graph.opset_import))):
        if opset.domain == _DOMAIN:
            del graph.opset_import[place]


class ConvertedNetwork(nn.Module):
    """A network that runs in ONNX Runtime at a lower precision, and exports as a placeholder."""

    def __init__(
        self, name: str, network: nn.Module, samples: np.ndarray, precision: Precision, opset: int
    ) -> None:
        super().__init__()
        self.name, self.network = name, network
        graph = to_onnx(network.eval(), samples[[0, -1]], "input", ["features"], opset)
        if precision == "int8":
            self.graph = to_int8(graph, samples)
        else:
            with warnings.catch_warnings(action="ignore"):  # it warns of each tiny weight
                float16 = OnnxModel(convert_float_to_float16(graph, keep_io_types=True))
            float16.topological_sort()  # the converter leaves its casts at the end
            self.graph = float16.model
        self._session = ort.InferenceSession(
            self.graph.SerializeToString(),
            session_options(usable_cores()),
            ["CPUExecutionProvider"],
        )
        self._shape = self(torch.from_numpy(samples[:1])).shape[1:]

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor
        if torch.onnx.is_in_onnx_export():
            shape = (x.shape[0], *self._shape)
            operator = f"{_DOMAIN}::{self.name}"
            features = torch.onnx.ops.symbolic(
                operator, [x], dtype=torch.float32, shape=shape, version=1
            )
        elif x.requires_grad:  # synthetic exemplars need a gradient, which ONNX Runtime lacks
            features = self.network(x)
        else:
            features = torch.from_numpy(self._session.run(None, {"input": x.numpy()})[0])
        return features


class _EndToEnd(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, image: Tensor) -> Tensor:
        tokens: Tensor = self.backbone(self.backbone.frozen(image))
        return tokens


class _ConvertedBackbone(Backbone):
    """A backbone that is entirely frozen, and runs at a lower precision."""

    def __init__(self, backbone: Backbone, whole: ConvertedNetwork) -> None:
        super().__init__()
        self.whole, self.trainable = whole, []
        self.grid, self.width, self.pretrained = backbone.grid, backbone.width, backbone.pretrained
        self.middle_tokens = backbone.middle_tokens

    def frozen(self, image: Tensor) -> Tensor:
        tokens: Tensor = self.whole(image)
        return tokens

    def forward(self, x: Tensor) -> Tensor:
        return x


def _networks(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """Yields each backbone or convolutional stack, after its parent module and attribute name."""
    for name, child in parent.named_children():
        is_stack = isinstance(child, nn.Sequential) and isinstance(next(iter(child), 0), nn.Conv2d)
        if is_stack or isinstance(child, Backbone):
            yield parent, name, child
        else:
            yield from _networks(child)


@torch.no_grad()
def _inputs_of(
    networks: list[nn.Module], model: Family, images: np.ndarray
) -> dict[nn.Module, np.ndarray]:
    """Records each network's inputs during prediction. Unused networks are left out."""
    seen: dict[nn.Module, list[np.ndarray]] = {}

    def watch(network: nn.Module, method: str) -> None:
        original = getattr(network, method)

        def watched(x: Tensor) -> object:
            seen.setdefault(network, []).append(x.contiguous().numpy())
            return original(x)

        setattr(network, method, watched)

    methods = {n: "frozen" if isinstance(n, Backbone) else "forward" for n in networks}
    for network, method in methods.items():
        watch(network, method)
    try:
        for batch in torch.from_numpy(images).split(8):
            model.evidence(model.encode(batch))
    finally:
        for network, method in methods.items():
            delattr(network, method)
    return {network: np.concatenate(batches) for network, batches in seen.items()}
