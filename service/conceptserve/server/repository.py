"""Loading the models in a directory."""

import logging
from collections.abc import Callable
from pathlib import Path

from conceptserve.bundle.reading import Bundle, candidates, open_bundle
from conceptserve.errors import BundleError
from conceptserve.predictor import Predictor

log = logging.getLogger(__name__)


def find_models(directory: Path) -> dict[str | None, list[Path]]:
    """Each model's versions, newest first, by the name of its folder.

    `directory` may also be one model's folder or one bundle. Its manifest then gives the name.
    """
    models: dict[str | None, list[Path]] = {
        folder.name: versions
        for folder in sorted(directory.glob("[!.]*"))
        # A numbered folder with a manifest is a version, of the model that `directory` is.
        if (versions := candidates(folder)) and not (folder.name.isdigit() and versions == [folder])
    }
    if not models and (versions := candidates(directory)):
        models[None] = versions
    if not models:
        raise BundleError(
            f"no models in {directory}: expected NAME/VERSION/manifest.json under it; "
            "`conceptserve train` writes one"
        )
    return models


def load_models(
    models: dict[str | None, list[Path]], prepare: Callable[[Bundle], Predictor]
) -> list[Predictor]:
    """Loads each model's newest sound version. A broken one is logged and passed over."""
    loaded = []
    for name, versions in models.items():
        for path in versions:
            try:
                loaded.append(prepare(open_bundle(path, name)))
                break
            except BundleError as error:
                log.error("not serving %s: %s", path, error)
    if not loaded:
        raise BundleError("no model could be loaded; the reasons are above")
    return loaded
