"""One version of one model, loaded and checked. Every prediction is made by `Predictor.predict`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from io import BytesIO
from time import perf_counter
from zipfile import ZipFile

import numpy as np

from conceptserve.batch_result import BatchResult
from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    BIAS,
    EXEMPLAR_DISTANCES,
    EXEMPLARS_FILE,
    LOGITS,
    MODEL_FILE,
    NOVELTY,
    PATCH_SIMILARITIES,
    PEAK_PATCHES,
    PROFILE_FILE,
    RELEVANCES,
    SHAPES_FILE,
    TOKEN_SPANS,
    TOP_CONCEPTS,
    TOP_RELEVANCES,
    TOP_SIMILARITIES,
)
from conceptserve.bundle.reading import Bundle
from conceptserve.bundle.replay import Replay, check_top_terms
from conceptserve.errors import BundleError, ConceptServeError
from conceptserve.explain.drift import Profile
from conceptserve.explain.explainer import Explainer
from conceptserve.explain.options import CheckedOptions
from conceptserve.explain.shapes import Shapes
from conceptserve.inputs.kind import Batch
from conceptserve.inputs.raw import RawInputs
from conceptserve.inputs.registry import input_kind
from conceptserve.runtime.cores import usable_cores
from conceptserve.runtime.devices import Device
from conceptserve.runtime.gpu.fallback import first_that_works
from conceptserve.runtime.gpu.options import IN_PROCESS, TENSOR_CORES, TENSORRT, GpuOptions
from conceptserve.runtime.gpu.session import GpuSession
from conceptserve.runtime.lengths import runner_for
from conceptserve.runtime.sessions import (
    CpuSession,
    OutputNames,
    Outputs,
    Session,
    SharedCpuSession,
)

_LIGHT_MODEL_BYTES = 2**20


class Predictor:
    """Construction warms the model up and checks it against the answers stored in its bundle.

    After that it opens no file, so the bundle may be moved, swapped or deleted. Thread-safe.
    """

    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        max_batch: int | None = None,
        threads: int | None = None,
        cores: int | None = None,
        concurrent: bool = False,
        gpu_options: GpuOptions = IN_PROCESS,
    ) -> None:
        """`cores` are those that it may use. A `concurrent` one expects several runs at once."""
        manifest = bundle.manifest
        self.bundle = bundle
        try:
            self.kind = input_kind(manifest)
        except BundleError as error:
            raise _failed_trial(bundle, error) from error
        self.max_batch = max_batch or self.kind.default_max_batch(device != "cpu")
        self._explainer = Explainer(bundle, self.kind)
        self.options = self._explainer.options

        constant = [BIAS, RELEVANCES] if manifest.fixed_relevances else [BIAS]
        self._varying = [name for name in (LOGITS, ACTIVATIONS, RELEVANCES) if name not in constant]
        self._varying += [EXEMPLAR_DISTANCES] * manifest.has_exemplar_distances
        self._varying += [TOKEN_SPANS] * manifest.has_spans
        self._varying += [NOVELTY] * bool(manifest.novelty_threshold)
        self._top = [TOP_RELEVANCES if name == RELEVANCES else name for name in self._varying]
        self._top.append(TOP_CONCEPTS)
        if manifest.patch_grid:
            self._varying.append(PATCH_SIMILARITIES)
            self._top.append(TOP_SIMILARITIES)
        varying = dict.fromkeys(self._varying + self._top * bool(manifest.top_terms))
        names = OutputNames(list(varying), constant)
        try:
            self._read_files()
            if device == "cpu":
                # A table model takes microseconds, which is less than waking a second thread takes.
                threads = threads or ((cores or usable_cores()) if self.kind.is_heavy else 1)
                kind = SharedCpuSession if concurrent and threads > 1 else CpuSession
                self._use(
                    kind(
                        bundle.path / MODEL_FILE, manifest.input, self.max_batch, threads, constant
                    )
                )
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise _failed_trial(bundle, error) from error
        if device != "cpu":
            uses_tensorrt = device == "tensorrt" and manifest.precision != "int8"
            options = gpu_options.changed(add=(TENSORRT,) * uses_tensorrt)
            if manifest.input.varies_in_length:  # each option needs inputs of one fixed shape
                options = GpuOptions()
            on_cpu = partial(Predictor, bundle, "cpu", max_batch=1)
            first_that_works(bundle, names, self.max_batch, options, self._use, on_cpu)

    def predict(
        self,
        jobs: Sequence[tuple[Batch, CheckedOptions]],
        on_computed: Callable[[Outputs], None] | None = None,
    ) -> list[BatchResult]:
        """Runs the model once on up to `max_batch` rows in all, and gives a result for each job.

        Jobs with the same options are explained together. `on_computed` gets the graph's outputs.
        """
        by_options: dict[CheckedOptions, list[Batch]] = {}
        for batch, options in jobs:
            if len(batch.tensor):
                by_options.setdefault(options, []).append(batch)
        groups = {options: Batch.joined(batches) for options, batches in by_options.items()}
        explained, start = {}, 0
        if groups:
            top_terms = self.bundle.manifest.top_terms
            top_only = all(options.needs_only_top_terms(top_terms) for options in groups)
            outputs = self.compute(Batch.joined([*groups.values()]).tensor, True, top_only)
            if on_computed:
                on_computed(outputs)
        for options, batch in groups.items():
            rows = slice(start, start := start + len(batch.tensor))
            own = outputs if len(groups) == 1 else self._rows_of(outputs, rows)
            whole = self._explainer.explain(own, batch, options, self.each_batch)
            explained[options] = whole.split(by_options[options])
        return [
            next(explained[options]) if len(batch.tensor) else BatchResult.of_errors(batch.errors)
            for batch, options in jobs
        ]

    def predict_inputs(
        self, inputs: RawInputs, options: CheckedOptions, first: int | None = 0
    ) -> BatchResult:
        """Answers up to `max_batch` inputs. Errors number them from `first`, unless it is None."""
        return self.predict([(self.kind.decode(inputs, first), options)])[0]

    def compute(
        self, tensors: Sequence[np.ndarray] | np.ndarray, maps: bool = False, top_only: bool = False
    ) -> Outputs:
        """The graph's outputs for up to `max_batch` inputs, with the large `maps` on request.

        `top_only` copies from the device only the maps and relevances of the graph's top terms.
        """
        names, batch = self._top if top_only else self._varying, np.asarray(tensors)
        outputs = runner_for(self._session, self.bundle.manifest.input)(batch, names)
        if self.bundle.manifest.patch_grid:
            found = outputs[names[-1]] if maps else outputs.pop(names[-1])
            outputs[PEAK_PATCHES] = found.reshape(*found.shape[:2], -1).argmax(2)
        return outputs | self.constants

    def each_batch(self, tensors: np.ndarray) -> Iterator[Outputs]:
        for start in range(0, len(tensors), self.max_batch):
            yield self.compute(tensors[start : start + self.max_batch])

    def is_light(self, options: CheckedOptions) -> bool:
        """Whether answering one input takes less time than handing it to another thread."""
        is_small = self.device == "cpu" and not self.kind.is_heavy and self._is_small
        return is_small and options.top_k <= 50 and not options.searches

    def still_runs(self) -> bool:
        """After a failed run, tells a lost device from a bad input."""
        spec = self.bundle.manifest.input
        try:
            self._session.run(np.zeros((1, *spec.shape), spec.dtype), [LOGITS])
        except Exception:
            return False
        return True

    def close(self) -> None:
        """Frees a GPU's memory now, and not soon after the last reference. No call may follow."""
        if isinstance(self._session, GpuSession):
            self._session.close()

    def _rows_of(self, outputs: Outputs, rows: slice) -> Outputs:
        return {k: array if k in self.constants else array[rows] for k, array in outputs.items()}

    def _read_files(self) -> None:
        bundle, manifest = self.bundle, self.bundle.manifest
        self._is_small = (bundle.path / MODEL_FILE).stat().st_size < _LIGHT_MODEL_BYTES
        self._replay = Replay(bundle)
        self.samples = self._replay.most_typical_first()  # for trying the model out
        self.profile = None
        if PROFILE_FILE in manifest.files:
            self.profile = Profile(**bundle.arrays(PROFILE_FILE))
            if not self.profile.fits(len(manifest.concepts)):
                raise BundleError(f"{PROFILE_FILE} doesn't fit the manifest")
        self.shapes = None
        if SHAPES_FILE in manifest.files:
            self.shapes = Shapes(manifest, self.kind.columns, bundle.arrays(SHAPES_FILE))
        self.exemplars = None
        if EXEMPLARS_FILE in manifest.files:  # a copy, since the file may be overwritten
            self.exemplars = ZipFile(BytesIO((bundle.path / EXEMPLARS_FILE).read_bytes()))

    def _use(self, session: Session) -> None:
        """Replays the stored examples, also at each batch size that has kernels of its own."""
        manifest, options = self.bundle.manifest, self.options.check({"top_k": 1})
        self._session, self.lanes, self.constants = session, session.lanes, session.constants
        self.device, self.gpu_options = session.device, session.options
        uses_tf32 = TENSOR_CORES in session.options or TENSORRT in session.options
        self.precision: str = manifest.precision  # of the backbone, as it runs here
        if uses_tf32 and manifest.precision == "float32":
            self.precision = "tf32"
        self.seconds_per_input = math.inf
        for examples in self._replay.batches(self.max_batch, session.sizes):
            batch, began = Batch(self._replay.inputs[examples]), perf_counter()
            outputs = self.compute(batch.tensor, True, manifest.top_terms > 0)
            seconds = (perf_counter() - began) / len(examples)
            self.seconds_per_input = min(self.seconds_per_input, seconds)
            self._replay.check(examples, outputs, self.precision)
            if manifest.top_terms and self.device != "cpu":  # wrong ones would still add up
                check_top_terms(outputs, self.compute(batch.tensor, True))
            result = self._explainer.explain(outputs, batch, options, self.each_batch)
            for error in result.errors().values():
                raise error


def _failed_trial(bundle: Bundle, error: Exception) -> BundleError:
    if isinstance(error, ConceptServeError):
        return BundleError.at(bundle.path, "replay", f"it fails its trial run: {error}")
    # Other libraries' messages may contain paths, which clients must not see.
    return BundleError.at(bundle.path, "replay", "it can't be run; export it again", error)
