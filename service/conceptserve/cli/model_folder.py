"""What `models`, `promote` and `rollback` share: a model's versions, and their state in words."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from conceptserve.bundle.promotions import Promotions, Trial, part_in_traffic
from conceptserve.bundle.versions import version_folders, version_of
from conceptserve.errors import BundleError, InvalidInputError, listed
from conceptserve.results import Candidate


def numbered_versions(model: Path) -> dict[int, Path]:
    """Newest first."""
    if versions := {version_of(path): path for path in version_folders(model)}:
        return versions
    raise InvalidInputError(
        f"{model} has no numbered versions; expected a model's folder, such as exported/NAME"
    )


def require_valid(versions: Mapping[int, Path], version: int, argument: str) -> None:
    if version not in versions:
        raise InvalidInputError(f"{argument}: got {version}; expected one of {listed(versions)}")
    if error := _load_error(versions[version]):
        raise error


def valid_defaults(versions: Mapping[int, Path], pin: int, state: Promotions) -> Iterator[int]:
    """The version that a server makes its default, and then each that it would fall back to."""
    for version, path in versions.items():
        is_eligible = pin in (0, version) or (version < pin and not state.was_skipped(version))
        if is_eligible and not _load_error(path):
            yield version


def release_lines(
    versions: Iterable[int], pin: int, aliases: Mapping[str, int], trial: Trial | Candidate | None
) -> Iterator[str]:
    for alias, version in sorted(aliases.items()):
        yield f"@{alias} is version {version}"
    if trial:
        yield f"on trial: version {trial.version} {part_in_traffic(trial.share, trial.shadow)}"
    if waiting := [v for v in versions if v > pin > 0 and not (trial and v == trial.version)]:
        yield f"waiting to be promoted: {listed(sorted(waiting, reverse=True))}"


def _load_error(path: Path) -> BundleError | None:
    """Why a server would reject this version, if it would."""
    from conceptserve.bundle.reading import open_version
    from conceptserve.predictor import Predictor

    try:
        Predictor(open_version(path), "cpu", max_batch=1)
    except BundleError as error:
        return error
    return None
