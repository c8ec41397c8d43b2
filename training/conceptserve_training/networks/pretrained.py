"""Building a timm network by name, and getting its weights from the hub or from the user's disk."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from conceptserve.errors import ConceptServeError, InvalidInputError, listed, quoted
from conceptserve_training import progress
from conceptserve_training.networks import dinov2

SMALL_CNN = "small-cnn"  # the one backbone that is not pretrained

# The commits that are downloaded by default, so that the same command gives the same model.
_REVISIONS = {
    dinov2.NAME: dinov2.REVISION,
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")


def is_known(name: str) -> bool:
    name = name.partition("@")[0]
    is_ours = name in ("auto", SMALL_CNN, *dinov2.ARCHITECTURES)
    return is_ours or timm.is_model(name.removeprefix("timm/"))


def create(name: str, **options: Any) -> Any:
    architecture = dinov2.ARCHITECTURES.get(name, name.removeprefix("timm/"))
    if ":" not in architecture and not timm.is_model(architecture):
        raise InvalidInputError(
            f"backbone: got {quoted(name)}; expected {dinov2.NAME}, {SMALL_CNN}, a model's folder, "
            f"or a timm model such as {listed(timm.list_models(), name, limit=3)}"
        )
    try:
        return timm.create_model(architecture, **options)
    except RuntimeError as error:  # an unknown tag after the dot
        raise InvalidInputError(f"backbone: {error}") from error


def downloaded_weights(name: str, revision: str, net: Any, **options: Any) -> dict[str, Tensor]:
    """The weights of `create(name, **options)`, which `net` is."""
    is_dinov2, overlay = name in dinov2.ARCHITECTURES, dict[str, object]()
    repository = name if is_dinov2 else net.pretrained_cfg.get("hf_hub_id", "")
    revision = revision or _REVISIONS.get(repository, "")
    if repository and not revision:
        progress.warn(
            f"Using the latest weights of {repository}, which may change. To pin them, "
            f"use --backbone {name}@COMMIT."
        )
    try:
        if is_dinov2:
            overlay = {"state_dict": dinov2.weights(revision or "main", name)}
        elif repository and revision:
            overlay = {"hf_hub_id": f"{repository}@{revision}"}
        source = create(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # the hub's and its HTTP client's errors share no base
        raise ConceptServeError(
            f"can't get the weights of {name} ({str(error).partition(chr(10))[0]}); check that "
            f"huggingface.co can be reached, or use --backbone with a model's folder or {SMALL_CNN}"
        ) from error
    weights: dict[str, Tensor] = source.state_dict()
    return weights


def architecture_in(path: Path) -> str:
    """The backbone that a folder holds: timm's, or a DINOv2 or text model of transformers."""
    config = _config(path)
    if isinstance(name := config.get("architecture"), str):
        return name
    if config.get("model_type") == "dinov2" and config.get("hidden_size") in dinov2.NAMES_BY_WIDTH:
        return dinov2.NAMES_BY_WIDTH[config["hidden_size"]]
    if "vocab_size" in config and isinstance(name := config.get("model_type"), str):
        return name
    raise InvalidInputError(
        f"backbone: got {path}, which doesn't say what network it is for; expected a folder with "
        "the config.json of a timm model, of DINOv2 or of a text model. Otherwise name the network "
        f"too, as in --backbone resnet50 --set backbone_weights={path}"
    )


def own_scaling(path: Path) -> dict[str, Any]:
    """The `mean` and `std` of the pixels, if a timm folder states them."""
    stated = _config(path).get("pretrained_cfg", {})
    return {key: stated[key] for key in ("mean", "std") if key in stated}


def own_weights(path: Path, name: str, net: Any) -> dict[str, Tensor]:
    """Reads every weight that `net` needs. Any others, such as a classifier's, are left out."""
    files = [path / file for file in _WEIGHTS_FILES] if path.is_dir() else [path]
    if not (file := next(filter(Path.is_file, files), None)):
        raise InvalidInputError(
            f"backbone_weights: found nothing at {path}; expected a file of weights, or a folder "
            f"that holds {' or '.join(_WEIGHTS_FILES)}"
        )
    try:
        state = timm.models.load_state_dict(str(file), weights_only=True)
    except Exception as error:  # pickle, zip and safetensors each have their own
        raise InvalidInputError(
            f"backbone_weights: can't read {file}; expected a safetensors file, or one written by "
            "torch.save(model.state_dict(), FILE). A pickled model object is never loaded"
        ) from error
    if name in dinov2.ARCHITECTURES:
        state = dinov2.renamed(state)
    # timm's own filter renames the original authors' weights, and resizes position embeddings.
    if convert := getattr(sys.modules[type(net).__module__], "checkpoint_filter_fn", None):
        with suppress(Exception):  # on another network's weights; the check below says so
            state = convert(state, net)
    needed = net.state_dict()
    state = {key: value for key, value in needed.items() if "num_batches_tracked" in key} | state
    if unfit := [k for k in needed if k not in state or state[k].shape != needed[k].shape]:
        raise InvalidInputError(
            f"backbone_weights: {file} lacks {len(unfit)} of the {len(needed)} weights of {name} "
            f"or has them in other shapes, such as {unfit[0]!r}. Its own are named like "
            f"{list(state)[-1]!r}. Name the network that it was saved from with --backbone"
        )
    return {key: state[key] for key in needed}


def _config(path: Path) -> dict[str, Any]:
    if not (file := path / "config.json").is_file():
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InvalidInputError(f"can't read {file} as a JSON object: {error}") from error
