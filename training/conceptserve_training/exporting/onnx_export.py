"""A PyTorch module as an ONNX graph that takes a batch of any size."""

import gc
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import torch
from onnx_ir.passes.common import NameFixPass
from timm.models import VisionTransformer
from torch import nn

from conceptserve.bundle.manifest import BATCH_AXIS


def opset_for(model: nn.Module) -> int:
    """Opset 23 has fused attention, but from 22 ONNX Runtime has no CUDA kernel for max pooling.

    onnx's own default is newer than ONNX Runtime accepts.
    """
    kinds = {type(module) for module in model.modules()}
    return 23 if VisionTransformer in kinds and nn.MaxPool2d not in kinds else 20


def to_onnx(
    module: nn.Module,
    pair: np.ndarray,
    input_name: str,
    output_names: Sequence[str],
    opset: int,
    dynamic_axes: Sequence[str] = (BATCH_AXIS,),
) -> onnx.ModelProto:
    """`pair` is a batch of two, since the exporter would treat a batch size of one as constant."""
    with _quiet_and_fast():
        program = torch.onnx.export(
            module,
            (torch.from_numpy(pair),),
            input_names=[input_name],
            output_names=list(output_names),
            dynamic_shapes=(dict(enumerate(dynamic_axes)),),
            opset_version=opset,
            verbose=False,
        )
    assert program is not None
    NameFixPass()(program.model)  # an output such as "embedding" may be a step's name as well
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    return program.model_proto


@contextmanager
def _quiet_and_fast() -> Iterator[None]:
    # The exporter's warnings are about its own internals. The parity check judges the graph.
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    # Tracing allocates so many objects that garbage collection would take a quarter of its time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if was_collecting:
            gc.enable()
