"""A trained model to a bundle, for every family."""

from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnxruntime

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    EXEMPLAR_DISTANCES,
    LOGITS,
    MODEL_FILE,
    NOVELTY,
    PATCH_SIMILARITIES,
    PROFILE_FILE,
    RELEVANCES,
    REPLAY_FILE,
    ImageSpec,
    InputSpec,
    Manifest,
    PatchGrid,
    Precision,
    Provenance,
)
from conceptserve.bundle.reading import open_bundle
from conceptserve.bundle.writing import draft_bundle
from conceptserve.errors import BundleError
from conceptserve.predictor import Predictor
from conceptserve.runtime.sessions import Session, open_session
from conceptserve_training import progress
from conceptserve_training.checkpoint import Checkpoint
from conceptserve_training.curves import write_curves
from conceptserve_training.data.feed import Feed
from conceptserve_training.data.splits import Dataset
from conceptserve_training.evaluation import score
from conceptserve_training.exemplars import ExemplarStore
from conceptserve_training.family import Family
from conceptserve_training.graph import ServedGraph
from conceptserve_training.parity import BATCH_SIZES, check_parity
from conceptserve_training.precision.agreement import Answers, agreement
from conceptserve_training.precision.lowering import lower
from conceptserve_training.probe import probe_accuracy
from conceptserve_training.revisions import mention_pin
from conceptserve_training.survey import Survey
from conceptserve_training.top_terms import add_top_terms

_REPLAYED = 3
_CALIBRATION_IMAGES = 64
_LIBRARIES = ("conceptserve", "numpy", "onnx", "pillow", "timm", "torch", "torchvision")


def export_bundle(
    model: Family,
    feed: Feed,
    folder: Path,
    checkpoint: Checkpoint,
    exemplars: bool,
    precision: Precision = "float32",
    max_loss: float = 0,
) -> Path:
    """Writes the next version under `folder`, or raises and writes nothing."""
    dataset, spec = feed.dataset, feed.dataset.spec
    train, val = dataset.splits["train"], dataset.splits["val"]
    model.eval().requires_grad_(False)
    metrics = dict(checkpoint.baseline)
    metrics |= {f"{split}_probe_accuracy": a for split, a in probe_accuracy(model, feed).items()}
    if precision != "float32":
        before = Answers(model, feed)
        feed = _lowered(model, feed, precision)
        metrics |= agreement(before, Answers(model, feed), precision, max_loss)
    groundings = model.ground(feed)
    metrics |= model.diagnose(feed)
    random = np.random.default_rng(model.recipe.seed)
    survey = Survey(model, feed)
    metrics |= survey.unfamiliar_shares()

    graph = ServedGraph(model.cpu(), survey.novelty.cpu())
    held_out = val.inputs[random.integers(len(val), size=sum(BATCH_SIZES))]
    synthetic = _synthetic_inputs(spec, random)
    # Each concept's strongest example: for a prototype, the image that it was copied from, where
    # the distance is zero and rounding matters most.
    sources = sorted({g[0].example for g in groundings if g and g[0].example is not None})
    replayed = held_out[:_REPLAYED] if exemplars else synthetic
    expected = graph.run(replayed)
    grid = None
    if PATCH_SIMILARITIES in expected:
        rows, columns = expected[PATCH_SIMILARITIES].shape[2:]
        grid = PatchGrid(rows=rows, columns=columns, window=model.patch_window)

    with draft_bundle(folder) as draft:
        with progress.bar("export to ONNX"):
            graph.write_onnx(draft.path / MODEL_FILE, held_out[:2])
            session = open_session(draft.path / MODEL_FILE, spec, "cpu", max_batch=1)
        checked = np.concatenate([held_out, synthetic, train.inputs[sources]])
        metrics["onnx_logit_difference"] = check_parity(graph, session, checked)
        metrics |= _measure(session, dataset)
        metrics["temperature"] = float(model.temperature)

        concepts = survey.with_ranges(model.describe_concepts(expected[ACTIVATIONS].shape[1]))
        if exemplars:
            store = ExemplarStore(spec, train, dataset.classes, grid)
            concepts = [
                concept.model_copy(update={"exemplars": tuple(map(store.add, shown))})
                for concept, shown in zip(concepts, groundings, strict=True)
            ]
            if store.images:
                draft.write_exemplars(store.images)
        answers = {name: expected[name] for name in (LOGITS, ACTIVATIONS, NOVELTY)}
        draft.write_arrays(REPLAY_FILE, {spec.tensor_name: replayed} | answers)
        draft.write_arrays(PROFILE_FILE, survey.profile()._asdict())
        write_curves(draft.path, checkpoint.curves)
        for file, arrays in model.attachments().items():
            draft.write_arrays(file, arrays)
        manifest = Manifest(
            name=folder.name,
            family=model.name,
            input=survey.input_spec(),
            label_column=checkpoint.label_column,
            classes=dataset.classes,
            concepts=tuple(concepts),
            fixed_relevances=len(expected[RELEVANCES]) == 1,
            term_order=model.term_order,
            always_shown=model.always_shown,
            patch_grid=grid,
            has_exemplar_distances=EXEMPLAR_DISTANCES in expected,
            precision=precision,
            named_concepts=survey.named_concepts(concepts),
            takes_activations=model.takes_activations,
            novelty_threshold=survey.novelty_threshold,
            metrics=dict(sorted(metrics.items())),
            provenance=_provenance(model, dataset),
        )
        top_terms = add_top_terms(draft.path / MODEL_FILE, manifest)
        draft.write_manifest(manifest.model_copy(update={"top_terms": top_terms}))
        Predictor(open_bundle(draft.path), "cpu", max_batch=1)  # as a server will load it
        _warn_of_earlier_versions(folder)
        return draft.publish()


def _lowered(model: Family, feed: Feed, precision: Precision) -> Feed:
    """Lowers the model's backbone, and returns a feed of its new features."""
    sample = feed.sample("train", _CALIBRATION_IMAGES).numpy()
    with progress.bar(f"convert to {precision}"):
        lower(model.cpu(), precision, feed.dataset.splits["train"].inputs[sample])
    feed = Feed(model, feed.dataset, model.recipe, private=True)
    model.reanchor(feed)
    return feed


def _warn_of_earlier_versions(folder: Path) -> None:
    with suppress(BundleError):  # there may be no earlier version
        mention_pin(folder)
        latest = open_bundle(folder)
        if changes := latest.manifest.provenance.changes:
            progress.say(
                f"The new version lacks what was done to version {latest.version} after "
                f"training: {'; '.join(changes)}."
            )


def _measure(session: Session, dataset: Dataset) -> dict[str, float]:
    batch_size = 4 if np.prod(dataset.spec.shape) > 10_000 else 256
    metrics = {}
    for name, split in dataset.splits.items():
        if name != "train":
            scores = score(
                lambda batch: session.run(batch, [LOGITS]), batch_size, split, f"evaluate: {name}"
            )
            metrics[f"{name}_accuracy"] = scores.accuracy
            metrics[f"{name}_calibration_error"] = scores.calibration_error
    return metrics


def _synthetic_inputs(spec: InputSpec, random: np.random.Generator) -> np.ndarray:
    """Inputs that reveal nothing of the data beyond what the manifest states."""
    if isinstance(spec, ImageSpec):
        return random.integers(256, size=(_REPLAYED, *spec.shape), dtype=np.uint8)
    columns = [
        random.integers(len(column.categories), size=_REPLAYED)
        if column.categories
        else random.normal(column.mean, column.scale, _REPLAYED)
        for column in spec.columns
    ]
    return np.stack(columns, axis=1).astype(np.float32)


def _provenance(model: Family, dataset: Dataset) -> Provenance:
    return Provenance(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        recipe=model.recipe.model_dump(mode="json"),
        seed=model.recipe.seed,
        data_sha256=dataset.sha256(),
        examples={name: len(split) for name, split in dataset.splits.items()},
        libraries={name: version(name) for name in _LIBRARIES}
        | {"onnxruntime": onnxruntime.__version__},
    )
