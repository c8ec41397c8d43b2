"""Finding the models in a listing. It allows what a served directory allows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from conceptserve.bundle.manifest import MANIFEST_FILE
from conceptserve.bundle.versions import version_number
from conceptserve.stores.address import is_plain
from conceptserve.stores.store import Entry

Parts = tuple[str, ...]
Files = dict[str, Entry]

MAX_SMALL_BYTES = 64 * 2**20  # of a manifest or a side file, which is read into memory


@dataclass
class StoredModel:
    """A bundle with no number is a model of its own, with that bundle as its only version."""

    versions: dict[Parts, Files] = field(default_factory=dict)  # that have a manifest
    side_files: Files = field(default_factory=dict)  # such as the pin, the aliases and the cards


def find_stored_models(entries: Mapping[Parts, Entry]) -> dict[Parts, StoredModel]:
    """Every path in the result is made of plain, visible names, so it stays inside a folder."""
    folders: defaultdict[Parts, Files] = defaultdict(dict)
    for parts, entry in entries.items():
        if len(parts) <= 3 and all(is_plain(part) and not part.startswith(".") for part in parts):
            folders[parts[:-1]][parts[-1]] = entry
    bundles = [folder for folder, files in folders.items() if MANIFEST_FILE in files]
    if () in bundles:
        return {(): StoredModel({(): folders[()]})}
    models: defaultdict[Parts, StoredModel] = defaultdict(StoredModel)
    for bundle in sorted(bundles, key=number_of, reverse=True):
        if bundle[:-1] not in bundles and (number_of(bundle) or len(bundle) == 1):
            models[bundle[:-1] if number_of(bundle) else bundle].versions[bundle] = folders[bundle]
    # A console's "create folder" leaves an empty object with the folder's name.
    taken = {folder[:depth] for folder in folders for depth in (1, 2)}
    for folder, model in models.items():
        if folder not in bundles:
            model.side_files = {
                name: entry
                for name, entry in folders[folder].items()
                if entry.size <= MAX_SMALL_BYTES
                and not version_number(name)
                and (*folder, name) not in taken
            }
    return dict(models)


def number_of(bundle: Parts) -> int:
    return version_number(bundle[-1]) if bundle else 0
