"""Table models as scikit-learn estimators."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from conceptserve.bundle.manifest import TableSpec
from conceptserve.errors import InvalidInputError, listed
from conceptserve.inputs.raw import each_input, raw_input
from conceptserve.inputs.rows import RowEncoder
from conceptserve.stores.destinations import destination
from conceptserve.tables.cells import as_text
from conceptserve.tables.table import NO_HINTS
from conceptserve.targets.classification import softmax
from conceptserve_training import progress
from conceptserve_training.api import Written, checked_name
from conceptserve_training.data.dataset import Example
from conceptserve_training.data.sources import read_source
from conceptserve_training.exporting.exporter import export_bundle
from conceptserve_training.exporting.publishing import require_writable
from conceptserve_training.families import find_family
from conceptserve_training.family import Family
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.loop.preparation import prepare_run, trained_on
from conceptserve_training.loop.trainer import fit
from conceptserve_training.loop.validation import decide
from conceptserve_training.targets.registry import target_for

_MIN_ROWS = 4
_BLOCK = 4096  # rows


class _ConceptEstimator(BaseEstimator):  # type: ignore[misc]
    """It keeps its training rows, since an export takes its checks and exemplars from them."""

    family: str | type[Family]
    settings: Mapping[str, object] | None
    random_state: int
    verbose: bool

    def export(
        self, out: str | os.PathLike[str] = "exported", name: str = "model", exemplars: bool = True
    ) -> Written:
        """Writes the model's next version under `out`/`name`, and returns the bundle's path."""
        check_is_fitted(self)
        model, run, name = self._model, self._run, checked_name(name)
        with destination(out, name) as target, progress.silenced(not self.verbose):
            require_writable(target.out, "out")
            source = read_source(self._rows, run.label_column, recipe=model.recipe)
            dataset = trained_on(run, model.recipe, source)
            assert dataset is not None
            feed = Feed(model, dataset, model.recipe)
            return target.deliver(export_bundle(model, feed, target.out / name, run, exemplars))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(self, frame: pd.DataFrame, labels: Any, name: object, **own: object) -> None:
        check_consistent_length(frame, labels)
        label = name if isinstance(name, str) else "target"
        while label.casefold() in (column.casefold() for column in frame):
            label += "_"
        self._rows = frame.assign(**{label: labels})
        settings = {"seed": self.random_state or 0, "test_fraction": 0, **(self.settings or {})}
        settings |= {key: value for key, value in own.items() if value is not None}
        with progress.silenced(not self.verbose), torch.random.fork_rng(devices=[]):
            family = find_family(self.family)
            model, dataset, run = prepare_run(
                family, self._rows, NO_HINTS, "model", label, settings, None, None
            )
            curves = fit(model, feed := Feed(model, dataset, model.recipe))
            self._run = decide(model, feed, run).model_copy(update={"curves": tuple(curves)})
        self._model, self._target = model, target_for(self._run.target, run.classes)

    def _frame(self, table: Any, reset: bool) -> pd.DataFrame:
        """A DataFrame may hold text. Anything else must be numbers."""
        if isinstance(table, pd.DataFrame):
            validate_data(self, table, reset=reset, skip_check_array=True)
        else:
            least = _MIN_ROWS if reset else 1
            table = validate_data(
                self, table, reset=reset, ensure_all_finite="allow-nan", ensure_min_samples=least
            )
        numbered = [f"x{index}" for index in range(self.n_features_in_)]
        names = list(getattr(self, "feature_names_in_", numbered))
        return pd.DataFrame(table).set_axis(names, axis=1).reset_index(drop=True)

    @torch.no_grad()
    def _logits(self, table: Any) -> np.ndarray:
        """As the exported bundle gives them, but added up in float64."""
        check_is_fitted(self)
        model = self._model
        assert isinstance(model.task.spec, TableSpec)
        encoder, logits = RowEncoder(model.task.spec), []
        rows = (raw_input(row).value for row in each_input(self._frame(table, reset=False)))
        features = np.array([encoder.from_row(row)[0] for row in rows], np.float32)
        for block in torch.from_numpy(features.reshape(-1, len(encoder.names))).split(_BLOCK):
            evidence = model.calibrated(model.evidence(model.encode(block)))
            terms = evidence.relevances.double() * evidence.activations[:, None]
            logits.append(terms.sum(2) + evidence.bias)
        return torch.cat(logits).numpy()


class ConceptClassifier(ClassifierMixin, _ConceptEstimator):  # type: ignore[misc]
    """Any family for tables. `settings` are its training settings, such as `monotone`.

    With two classes, `positive` names the one that is predicted from a threshold up.
    """

    def __init__(
        self,
        family: str | type[Family] = "gam",
        *,
        positive: object = None,
        threshold: float | None = None,
        costs: tuple[float, float] | None = None,
        settings: Mapping[str, object] | None = None,
        random_state: int = 0,
        verbose: bool = False,
    ) -> None:
        self.family, self.settings = family, settings
        self.positive, self.threshold, self.costs = positive, threshold, costs
        self.random_state, self.verbose = random_state, verbose

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        frame, labels = self._frame(X, reset=True), _checked_labels(self, y, dtype=None)
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        names = np.array([as_text(one) for one in classes.tolist()], object)
        if len(classes) < 2:
            raise InvalidInputError(f"y: got only one class, {names[0]!r}; expected two or more")
        if self.positive is not None and len(classes) > 2:
            raise InvalidInputError(f"positive: expected two classes with it; got {listed(names)}")
        positive = None if self.positive is None else as_text(self.positive)
        decision = {"positive": positive, "threshold": self.threshold, "costs": self.costs}
        self._fit(frame, names[indices], getattr(y, "name", None), **decision)
        # Training orders the classes in its own way.
        examples = [Example({}, name, None, "y") for name in names]
        self._order = self._target.encode(examples)
        if len(set(self._order)) < len(classes):
            raise InvalidInputError(
                f"y: got {listed(names)}; expected names that differ in more than case"
            )
        self.classes_ = classes
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def predict(self, X: Any) -> np.ndarray:  # noqa: N803
        logits = self._logits(X)
        labels: np.ndarray = self.classes_[self._order.argsort()[self._target.reply(logits)[0]]]
        return labels

    def predict_proba(self, X: Any) -> np.ndarray:  # noqa: N803
        return softmax(self._logits(X))[:, self._order]


class ConceptRegressor(RegressorMixin, _ConceptEstimator):  # type: ignore[misc]
    """Any family for tables. `settings` are its training settings, such as `coverage`."""

    def __init__(
        self,
        family: str | type[Family] = "gam",
        *,
        settings: Mapping[str, object] | None = None,
        random_state: int = 0,
        verbose: bool = False,
    ) -> None:
        self.family, self.settings = family, settings
        self.random_state, self.verbose = random_state, verbose

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        frame, labels = self._frame(X, reset=True), _checked_labels(self, y, dtype=np.float64)
        self._fit(frame, labels, getattr(y, "name", None), task="regression")
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def predict(self, X: Any) -> np.ndarray:  # noqa: N803
        return self._logits(X)[:, 0]

    def predict_interval(self, X: Any) -> np.ndarray:  # noqa: N803
        """N × 2: the ends of each row's conformal interval."""
        logits = self._logits(X)
        interval = self._target.reply(logits)[1]["interval"].fields
        return np.stack([interval["low"], interval["high"]], 1)


def _checked_labels(estimator: _ConceptEstimator, y: Any, dtype: Any) -> np.ndarray:
    if y is None:  # in scikit-learn's own words
        raise InvalidInputError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None"
        )
    labels: np.ndarray = check_array(
        column_or_1d(y, warn=True), ensure_2d=False, dtype=dtype, input_name="y"
    )
    return labels
