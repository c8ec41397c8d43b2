"""Which version answers a request while a candidate is on trial, and which is compared with it."""

from hashlib import blake2b

from conceptserve.predictor import Predictor
from conceptserve.server.models.versions import LoadedVersions


def choose(model: LoadedVersions, request_id: str) -> tuple[Predictor, Predictor | None]:
    """The version that answers, and the one to run afterwards for comparison, if any.

    It depends only on the id, so a retry gets the same version from any replica, and an id that the
    candidate answers stays with it when its share grows.
    """
    assert model.trial
    trial, candidate = model.trial, model.loaded[model.trial.version]
    if trial.share:
        key = f"{trial.version} {request_id}".encode(errors="replace")
        if int.from_bytes(blake2b(key, digest_size=6).digest()) < trial.share * 2**48:
            return candidate, model.default
    return model.default, candidate if trial.shadow else None
