"""Keeping a local folder in step with the models in a store."""

import re
import threading
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from conceptserve.bundle.promotions import POINTER_FILES, Promotions, pointed_at
from conceptserve.bundle.versions import version_number
from conceptserve.drafts import draft_in, replacing
from conceptserve.stores.address import Address
from conceptserve.stores.downloads import Download, IncompleteError, download
from conceptserve.stores.failures import StoreError
from conceptserve.stores.layout import Files, Parts, StoredModel, find_stored_models, number_of
from conceptserve.stores.store import Content, Entry, Store

_CARD = re.compile(r"card-(\d+)\.\w+")


@dataclass(frozen=True)
class Wanted:
    """Which versions of each model to hold. Incomplete ones don't count."""

    newest: int = 1
    named: Collection[int] = ()  # besides those that a pin or an alias names
    before_named: int = 0  # how many to hold below each named one
    downloads: int | None = None  # of the newest, the most to add in one pass


@dataclass
class Outcome:
    failures: list[StoreError | OSError] = field(default_factory=list)
    incomplete: dict[Parts, IncompleteError] = field(default_factory=dict)
    has_more: bool = False  # Wanted.downloads has left some versions for the next pass


class Mirror:
    """The mirror owns the folder and its parent. Use it on one thread; any may set `stop`.

    The folder never holds part of a version, so a server can poll it like any other.
    """

    def __init__(self, store: Store, source: Address, folder: Path, only: str = "") -> None:
        """If one of the models is named `only`, the others are left out."""
        self.store, self.source, self.folder, self._only = store, source, folder, only
        self.models: dict[Parts, StoredModel] = {}
        self.side_files: dict[Parts, tuple[Entry, Content]] = {}
        self.stop = threading.Event()
        self._held: dict[Parts, tuple[Files, frozenset[str]]] = {}
        self._incomplete: dict[Parts, tuple[Files, IncompleteError]] = {}

    def update(self, wanted: Wanted) -> Outcome:
        """Raises if the store can't be listed. If nothing changed, it makes no other request."""
        self.models, outcome = find_stored_models(self.store.entries(self.source)), Outcome()
        if (self._only,) in self.models:
            self.models = {(self._only,): self.models[self._only,]}
        for name, model in self.models.items():
            try:
                with ExitStack() as drafts:
                    self._update_model(name, model, wanted, outcome, drafts)
            except (StoreError, OSError) as error:  # the other models still follow the store
                outcome.failures.append(error)
        if () not in self.models:
            self._remove_others((), {name[0] for name in self.models})
        return outcome

    def _update_model(
        self, name: Parts, model: StoredModel, wanted: Wanted, outcome: Outcome, drafts: ExitStack
    ) -> None:
        others = [(*name, file) for file in model.side_files if not _CARD.fullmatch(file)]
        changed = self._read_changed(model, others)
        known = self.side_files | changed
        named, promotions = pointed_at(
            *(known[*name, f][1].data if f in model.side_files else b"" for f in POINTER_FILES)
        )
        wanted = replace(wanted, named={*wanted.named, *named})
        held, fetched = self._fetch(model, wanted, promotions, outcome, drafts)

        # Every download is done, so these steps are quick. In this order, a version never appears
        # before the pin that holds it back, and never outlasts it.
        kept, has_numbers = {v[-1] for v in held if v != name}, name not in model.versions
        if has_numbers:
            self._remove_others(name, kept, only_versions=True)
        self._write(changed)
        for version, one in fetched.items():
            one.install()
            self._held[version] = model.versions[version], one.names
        if has_numbers:
            cards = [
                (*name, file)
                for file in model.side_files
                if (card := _CARD.fullmatch(file)) and card[1] in kept
            ]
            kept |= {other[0] for other in self.models if other and not name}
            self._remove_others(name, kept | {file[-1] for file in (*others, *cards)})
            for file in cards:
                self._write(self._read_changed(model, [file]))

    def _fetch(
        self,
        model: StoredModel,
        wanted: Wanted,
        promotions: Promotions,
        outcome: Outcome,
        drafts: ExitStack,
    ) -> tuple[set[Parts], dict[Parts, Download]]:
        """Returns the versions to hold, and the downloads of those that are new or changed."""
        held: set[Parts] = set()
        fetched: dict[Parts, Download] = {}
        newest, below, added = wanted.newest, 0, 0
        for version, files in model.versions.items():  # newest first
            number = number_of(version)
            is_needed = number in wanted.named or (below > 0 and not promotions.was_skipped(number))
            if not is_needed and newest <= 0:
                continue
            if not self._is_current(version, files):
                has_copy = self._path(version).exists()
                if not (is_needed or has_copy) and added == wanted.downloads:
                    outcome.has_more, newest = True, newest - 1
                    continue
                try:
                    fetched[version] = self._download(version, files, drafts)
                    added += not (is_needed or has_copy)
                except IncompleteError as error:
                    outcome.incomplete[version] = error
                    if not has_copy:  # an earlier, whole copy stays
                        continue
                except (StoreError, OSError) as error:  # this must not hold up a rollback
                    outcome.failures.append(error)
                    held.update(model.versions)  # and no copy makes room for one that didn't come
            held.add(version)
            newest -= 1
            below = wanted.before_named if number in wanted.named else below - is_needed
        return held, fetched

    def _path(self, parts: Parts) -> Path:
        return self.folder.joinpath(*parts)

    def _address(self, parts: Parts) -> Address:
        return Address(self.source.scheme, self.source.bucket, (*self.source.parts, *parts))

    def _is_current(self, version: Parts, files: Files) -> bool:
        held, names = self._held.get(version, (None, ()))
        return held == files and all((self._path(version) / name).is_file() for name in names)

    def _download(self, version: Parts, files: Files, drafts: ExitStack) -> Download:
        """An incomplete version is tried again only when one of its objects has changed."""
        if (known := self._incomplete.get(version)) and known[0] == files:
            raise IncompleteError(*known[1].args)
        draft = drafts.enter_context(draft_in(self.folder.parent))
        source, target = self._address(version), self._path(version)
        try:
            return download(self.store, source, files, draft, target, self.stop)
        except IncompleteError as error:
            self._incomplete[version] = files, IncompleteError(*error.args)
            raise

    def _read_changed(
        self, model: StoredModel, files: list[Parts]
    ) -> dict[Parts, tuple[Entry, Content]]:
        changed = {}
        for file in files:
            entry, held = model.side_files[file[-1]], self.side_files.get(file)
            if not (held and held[0] == entry and self._path(file).is_file()):
                changed[file] = entry, self.store.read(self._address(file))
        return changed

    def _write(self, files: dict[Parts, tuple[Entry, Content]]) -> None:
        for file, (entry, content) in files.items():
            path = self._path(file)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(content.data)
            is_needed = file[-1] in POINTER_FILES  # the other files' bytes need not stay in memory
            self.side_files[file] = entry, content if is_needed else content._replace(data=b"")

    def _remove_others(self, folder: Parts, kept: set[str], only_versions: bool = False) -> None:
        for path in sorted(self._path(folder).glob("*"), key=Path.is_file):
            is_version = version_number(path.name) and (*folder, path.name) not in self.models
            if path.name not in kept and (is_version or not only_versions):
                self.side_files.pop((*folder, path.name), None)
                with draft_in(self.folder.parent) as removed:  # so that it vanishes all at once
                    path.rename(removed)
