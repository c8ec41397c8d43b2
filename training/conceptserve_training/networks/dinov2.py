"""Meta's DINOv2 weights (Oquab et al., 2023), renamed to fit timm's vision transformer."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

NAME = "facebook/dinov2-small"
REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
NAMES_BY_WIDTH = {384: NAME, 768: "facebook/dinov2-base", 1024: "facebook/dinov2-large"}
ARCHITECTURES = {
    name: f"vit_{name.partition('-')[2]}_patch14_dinov2" for name in NAMES_BY_WIDTH.values()
}
SIDE = 224  # a 16 × 16 grid; the weights' own 518 pixels would cost eight times as much

_RENAMED = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def weights(revision: str, repository: str = NAME) -> dict[str, Tensor]:
    return renamed(load_file(hf_hub_download(repository, "model.safetensors", revision=revision)))


def renamed(published: dict[str, Tensor]) -> dict[str, Tensor]:
    """From the names that transformers uses. Weights with other names are left as they are."""
    state = {}
    for name, tensor in published.items():
        name = name.removeprefix("dinov2.")  # a fine-tuned classifier's
        for theirs, ours in _RENAMED.items():
            name = name.replace(theirs, ours)
        state[name] = tensor
    state.pop("embeddings.mask_token", None)  # used only in pretraining
    for name in [name for name in state if ".query." in name]:
        parts = [state.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        state[name.replace("query", "qkv")] = torch.cat(parts)
    return state
