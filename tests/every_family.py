"""Short runs of every family. As a script, it trains them all, alone or under torchrun."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from conceptserve_training.data.sources import read_source
from conceptserve_training.distributed import process_group
from conceptserve_training.families import FAMILIES
from conceptserve_training.inputs import toy_data
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.inputs.registry import KINDS
from conceptserve_training.loop.preparation import prepare
from conceptserve_training.loop.trainer import fit

_NAMED = {"concepts": toy_data.CONCEPTS, "epochs": 2}
_TUNED = {"backbone": "test_vit", "tuned_blocks": 1, "image_size": 32}
_FINE = {"backbone": "test_vit", "image_size": 192, "feature_layer": 1, "prototypes_per_class": 2}
# By name: a family, its kind of data, and its settings.
RUNS = {
    "linear": ("linear", "table", {}),
    "gam": ("gam", "table", {"folds": 2, "learning_rate": 0.3}),
    "rules": ("rules", "table", {}),
    "tree": ("tree", "table", {"epochs": 15}),
    "senn": ("senn", "table", {"epochs": 3}),
    "senn-images": ("senn", "image", {"epochs": 2}),
    "cbm": ("cbm", "table", _NAMED | {"mode": "joint"}),
    "whitening": ("whitening", "image", _NAMED),
    "pcn": ("pcn", "image", {"epochs": 3}),
    "protonet": ("protonet", "image", {"episodes": 10, "turned_classes": True}),
    "protopnet": ("protopnet", "image", {"joint_epochs": 2, "prototypes_per_class": 3}),
    "protopnet-tuned": ("protopnet", "image", _TUNED | {"warm_epochs": 1, "joint_epochs": 1}),
    "protopnet-parts": ("protopnet", "image", _FINE | {"parts": True, "cached_views": 0}),
    "protopnet-defects": ("protopnet", "image", _FINE | {"image_size": 64, "normal": "dash"}),
    "linear-text": ("linear", "text", {}),
    "cbm-text": ("cbm", "text", _NAMED | {"tuned_blocks": 1}),
    "protopnet-text": ("protopnet", "text", {"joint_epochs": 1, "tuned_blocks": 1}),
}


def prepared(name, folder, **more):
    family, kind, settings = RUNS[name]
    (folder := folder / name).mkdir(parents=True)
    data = toy_data.write(kind, folder, with_concepts="concepts" in settings)
    recipe_type, needed = FAMILIES[family].recipe_type, KINDS[kind].toy_settings(folder).items()
    settings = {key: value for key, value in needed if key in recipe_type.model_fields} | settings
    recipe = recipe_type.from_settings(settings | more)
    return prepare(FAMILIES[family], recipe, read_source(data, recipe=recipe))


def _with_running_statistics(model):
    """Turns off batch statistics, which differ by rank and would hide any other difference."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.train = lambda mode=True, module=module: torch.nn.Module.train(module, False)
    return model


def main(folder):
    with process_group(torch.device("cpu")) as ranks:
        folder = folder / f"{ranks.rank}-of-{ranks.count}"
        for name in RUNS:
            exact = {"augmentation": "none"}
            for kind, more in [("exact", exact), *[("usual", {})] * (ranks.count > 1)]:
                model, dataset = prepared(name, folder / kind, **more)
                feed = Feed(model, dataset, model.recipe, ranks)
                fit(_with_running_statistics(model) if more else model, feed)
                tensors = model.state_dict() | {"logits": feed.collect("test", model)}
                tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
                save_file(tensors, folder / kind / f"{name}.safetensors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
