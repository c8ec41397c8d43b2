"""Where training runs, and in what precision."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from conceptserve.errors import DeviceError, InvalidInputError, quoted
from conceptserve.runtime.devices import TrainingDevice
from conceptserve_training.family import Family
from conceptserve_training.networks.backbone import Backbone
from conceptserve_training.networks.text_encoder import TextEncoder


def choose_device(choice: TrainingDevice) -> torch.device:
    """Under torchrun, each process takes the GPU whose index is its local rank."""
    if choice not in ("auto", "cuda", "cpu"):
        raise InvalidInputError(f"device: got {quoted(choice)}; expected auto, cuda or cpu")
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "finds no GPU or driver" if torch.version.cuda else "was built without CUDA"
        raise DeviceError(f"can't train on a GPU: PyTorch {cause}; use --device cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise DeviceError(
            f"this is process {index + 1} on a machine with {count} GPUs; "
            f"give torchrun --nproc-per-node {count}"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Also turns off TF32, with which prototypes would differ from ONNX Runtime's features."""
    if device.type == "cpu":
        yield
        return
    try:
        with torch.backends.cudnn.flags(
            enabled=True, benchmark=False, deterministic=True, allow_tf32=False
        ):
            yield
    except torch.OutOfMemoryError as error:
        raise DeviceError(
            "the GPU ran out of memory; lower batch_size, image_size or tuned_blocks with --set"
        ) from error


def has_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def cpu_has_bfloat16() -> bool:
    """Without these instructions, bfloat16 is slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _gains_from_bfloat16(module: nn.Module, device: torch.device) -> bool:
    if isinstance(module, TextEncoder) and any(p.requires_grad for p in module.parameters()):
        return cpu_has_bfloat16() if device.type == "cpu" else has_bfloat16(device)
    return isinstance(module, Backbone) and bool(module.trainable) and has_bfloat16(device)


@contextmanager
def mixed_precision(model: Family) -> Iterator[None]:
    """Runs the backbones' training steps in bfloat16, if the recipe and the device allow it.

    bfloat16 needs no loss scaling. Distances, losses and all measurements stay in float32.
    """
    device, inside = model.device, ExitStack()
    is_enabled = getattr(model.recipe, "mixed_precision", False)

    def enter(module: nn.Module, inputs: object) -> None:
        inside.enter_context(torch.autocast(device.type, torch.bfloat16, torch.is_grad_enabled()))

    def leave(module: nn.Module, inputs: object, features: Tensor) -> Tensor:
        inside.close()
        return features.float()

    with ExitStack() as hooks, inside:
        for module in model.modules():
            if is_enabled and _gains_from_bfloat16(module, device):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
        yield


def random_state(device: torch.device) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type == "cuda" and torch.cuda.is_available():
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
