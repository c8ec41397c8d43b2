"""A bundle run in this process, with the answers that a server would give."""

import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Unpack

from conceptserve.explain.options import CheckedOptions, Options
from conceptserve.inputs.raw import Input, RawInput, in_batches, pandas_index, raw_input
from conceptserve.protocol import requests
from conceptserve.protocol.descriptions import describe_concept, describe_model
from conceptserve.protocol.reading import read_concept, read_model
from conceptserve.results import Concept, ModelInfo, Outcome, Prediction, Predictions
from conceptserve.runtime.devices import DeviceChoice, on_device

if TYPE_CHECKING:
    from conceptserve.predictor import Predictor


def load(bundle: str | os.PathLike[str], *, device: DeviceChoice = "auto") -> "LocalModel":
    """Loads a bundle, or the default version under a model's folder. Either may be a URL."""
    # Imported here so that programs which only call a server don't load ONNX Runtime.
    from conceptserve.bundle.reading import open_bundle
    from conceptserve.predictor import Predictor
    from conceptserve.stores.copies import local_copy

    with ExitStack() as stack:
        opened = open_bundle(stack.enter_context(local_copy(bundle)))
        predictor = on_device(device, opened, lambda chosen: Predictor(opened, chosen))
        weakref.finalize(predictor, stack.pop_all().close)  # a store's copy lasts as long
    return LocalModel(predictor)


def text_column_of(predictor: "Predictor") -> str | None:
    """As `raw_input` takes it."""
    text = predictor.kind.description().get("text")
    return str(text["column"]) if text else None


class LocalModel:
    """What `load` returns: `Client`'s methods for one model. Any number of threads may share it."""

    def __init__(self, predictor: "Predictor") -> None:
        self._predictor, self._text_column = predictor, text_column_of(predictor)

    def predict(self, input: Input | RawInput, **options: Unpack[Options]) -> Prediction:
        checked = self._checked(options)
        result = self._predictor.predict_inputs(
            [raw_input(input, self._text_column)], checked, None
        )
        outcome: Outcome = result.predictions()[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def predict_batch(self, inputs: Iterable[Input], **options: Unpack[Options]) -> Predictions:
        predictor, checked = self._predictor, self._checked(options)
        outcomes: list[Outcome] = []
        for batch in in_batches(inputs, predictor.max_batch, self._text_column):
            outcomes += predictor.predict_inputs(batch, checked, len(outcomes)).predictions()
        return Predictions(outcomes, pandas_index(inputs))

    def get_model(self) -> ModelInfo:
        return read_model(describe_model(self._predictor))

    def get_concept(self, concept_id: int) -> Concept:
        return read_concept(describe_concept(self._predictor, concept_id))

    def _checked(self, options: Options) -> CheckedOptions:
        if not options:
            return self._predictor.options.defaults
        # Through the request's messages, so that `load` accepts exactly what a client does.
        sent = requests.option_fields(options)
        return self._predictor.options.check(requests.read_options(**sent))
