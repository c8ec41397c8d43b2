"""Scoring pictures against phrases with SigLIP (Zhai et al., 2023) or a similar model."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from conceptserve.drafts import replacing
from conceptserve.errors import ConceptServeError, InvalidInputError, listed, quoted
from conceptserve_training import progress
from conceptserve_training.inputs.feature_cache import cache_folder
from conceptserve_training.networks.quiet_loading import quiet_loading

# The commits that are downloaded by default, so that the same command gives the same labels.
_REVISIONS = {
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
}
_BATCH = 16


class ImageTextModel:
    """Embeddings are cached on disk, and the model is loaded only if one is missing there."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        """`name` is a folder, or a model on the Hugging Face hub, perhaps as NAME@COMMIT."""
        self._device, self._dtype = device, _fastest_dtype(device)
        self._revision: str | None = None
        if (folder := Path(name).expanduser()).is_dir():
            self._name = str(folder)
            files = sorted((file.name, file.stat()) for file in folder.iterdir() if file.is_file())
            identity = repr([(file, status.st_size, status.st_mtime_ns) for file, status in files])
        elif folder.is_absolute() or name.startswith("."):
            raise InvalidInputError(
                f"labeller: {name} is not a folder; expected the folder of an image-text model, "
                "or its name on huggingface.co"
            )
        else:
            self._name, _, revision = name.partition("@")
            self._revision = revision or _REVISIONS.get(self._name)
            identity = f"{self._name}@{self._revision or self._latest_commit()}"
        self._folder = cache_folder() / _key(f"{identity} {self._dtype}".encode())

    def similarities(
        self, pictures: Iterable[Image.Image], count: int, phrases: Sequence[str]
    ) -> np.ndarray:
        """Pictures × phrases: the cosine of their embeddings. There are `count` pictures."""
        texts, images, waiting = [], [], iter(pictures)
        for rows in progress.batches("", len(phrases), _BATCH):
            lower = [phrase.lower() for phrase in phrases[rows]]  # as SigLIP saw them in training
            texts += self._cached(lower, [f"text {one}".encode() for one in lower], self._texts)
        for _ in progress.batches("score the phrases", count, _BATCH):
            batch = [picture.convert("RGB") for picture in islice(waiting, _BATCH)]
            contents = [f"image {one.size}".encode() + one.tobytes() for one in batch]
            images += self._cached(batch, contents, self._images)
        similarities: np.ndarray = np.stack(images) @ np.stack(texts).T
        return similarities

    def _cached(
        self, items: list[Any], contents: list[bytes], embed: Callable[[list[Any]], torch.Tensor]
    ) -> list[np.ndarray]:
        files, found = [self._folder / f"{_key(content)}.npy" for content in contents], {}
        for index, file in enumerate(files):
            with suppress(OSError, ValueError, EOFError):
                found[index] = np.load(file, allow_pickle=False)
                file.touch()  # the cache deletes the least recently used files
        if missing := [index for index in range(len(items)) if index not in found]:
            with torch.no_grad():
                embeddings = embed([items[index] for index in missing]).float().cpu()
            for index, row in zip(missing, torch.nn.functional.normalize(embeddings), strict=True):
                found[index] = row.numpy()
                with suppress(OSError):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    with replacing(files[index]) as draft:
                        np.save(draft, found[index], allow_pickle=False)
        return [found[index] for index in range(len(items))]

    def _images(self, pictures: list[Image.Image]) -> torch.Tensor:
        model, processor = self._loaded
        inputs = processor(images=pictures, return_tensors="pt").to(self._device, self._dtype)
        embeddings: torch.Tensor = model.get_image_features(**inputs).pooler_output
        return embeddings

    def _texts(self, phrases: list[str]) -> torch.Tensor:
        model, processor = self._loaded
        # SigLIP reads its last position, so a text must be padded to the length it trained with.
        length = model.config.text_config.max_position_embeddings
        inputs = processor.tokenizer(
            phrases, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        embeddings: torch.Tensor = model.get_text_features(**inputs.to(self._device)).pooler_output
        return embeddings

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        transformers = _transformers()
        options = {"revision": self._revision or "main", "trust_remote_code": False}
        # Loading may draw random numbers, and a run must not depend on what was cached.
        with torch.random.fork_rng(devices=[]), quiet_loading():
            try:
                processor = transformers.AutoProcessor.from_pretrained(self._name, **options)
                model, report = transformers.AutoModel.from_pretrained(
                    self._name, dtype=self._dtype, output_loading_info=True, **options
                )
            except Exception as error:  # the hub's and its HTTP client's errors share no base
                raise self._unavailable(error) from error
        if not (hasattr(model, "get_image_features") and hasattr(model, "get_text_features")):
            raise InvalidInputError(
                f"labeller: got {quoted(self._name)}, which is a {type(model).__name__}; expected "
                "a model that embeds both images and text, such as SigLIP"
            )
        if missing := sorted(report["missing_keys"]):  # they would be left random
            raise InvalidInputError(
                f"labeller: {quoted(self._name)} lacks the weights {listed(missing, limit=2)}; "
                "expected a whole model, with both its image and its text encoder"
            )
        return model.to(self._device).eval(), processor

    def _latest_commit(self) -> str:
        """The cache is keyed by it, since the model's main branch may change."""
        from huggingface_hub import hf_hub_download

        try:
            self._revision = Path(hf_hub_download(self._name, "config.json")).parent.name
        except Exception as error:
            raise self._unavailable(error) from error
        progress.warn(
            f"Using the latest weights of {self._name}, which may change. To pin them, set "
            f"labeller to {self._name}@{self._revision}."
        )
        return self._revision

    def _unavailable(self, error: Exception) -> ConceptServeError:
        reason = str(error).strip().partition("\n")[0]
        return ConceptServeError(
            f"labeller: can't load {self._name} ({reason}); expected an image-text model's folder, "
            "or its name on huggingface.co, which must be reachable"
        )


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ConceptServeError(
            f"scoring phrases needs {error.name}; in the checkout, run `pip install '.[phrases]'`"
        ) from error
    return transformers


def _fastest_dtype(device: str) -> torch.dtype:
    """Where bfloat16 is emulated, it is slower than float32."""
    if device.startswith("cuda"):
        is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_fast = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_fast else torch.float32


def _key(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
