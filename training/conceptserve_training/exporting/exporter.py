"""Writing a trained model's bundle. This is the same for every family."""

from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnxruntime
import torch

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
    TOKEN_SPANS,
    Manifest,
    PatchGrid,
    Precision,
    Provenance,
)
from conceptserve.bundle.reading import open_bundle
from conceptserve.bundle.writing import draft_bundle
from conceptserve.errors import BundleError
from conceptserve.runtime.lengths import runner_for
from conceptserve.stores.copies import as_given
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset, Split
from conceptserve_training.evaluation.curves import write_curves
from conceptserve_training.evaluation.outputs import cpu_session, one_output
from conceptserve_training.exporting.exemplars import ExemplarStore
from conceptserve_training.exporting.graph import ServedGraph
from conceptserve_training.exporting.parity import BATCH_SIZES, check_parity
from conceptserve_training.exporting.precision.agreement import Predictions, agreement
from conceptserve_training.exporting.precision.conversion import convert_backbones
from conceptserve_training.exporting.probe import probe_scores
from conceptserve_training.exporting.publishing import publish
from conceptserve_training.exporting.score_gap import warn_of_gap
from conceptserve_training.exporting.statistics import DataStatistics
from conceptserve_training.exporting.top_terms import add_top_terms
from conceptserve_training.family import Family
from conceptserve_training.grounding import with_spans
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.loop.checkpoint import Checkpoint
from conceptserve_training.targets.registry import target_for

_REPLAYED = 3  # inputs that a bundle stores with their outputs, to test itself when it loads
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
    kind, train, val = input_kind(spec), dataset.splits["train"], dataset.splits["val"]
    model.eval().requires_grad_(False)
    target = target_for(checkpoint.target, dataset.classes)
    metrics = checkpoint.baseline | checkpoint.cross_validation | probe_scores(model, feed)
    if precision != "float32":
        before = Predictions(model, feed)
        feed = _convert_precision(model, feed, precision)
        metrics |= agreement(before, Predictions(model, feed), precision, max_loss)
    groundings = model.ground(feed)
    metrics |= model.diagnose(feed)
    random = np.random.default_rng(model.recipe.seed)
    statistics = DataStatistics(model, feed)
    metrics |= statistics.unfamiliar_shares()
    if exemplars and model.evidence(feed.take("train", torch.arange(1))).token_spans is not None:
        groundings = with_spans(model, feed, groundings)

    graph = ServedGraph(model.cpu(), statistics.novelty.cpu())
    ordinary = val.ordinary_rows()
    chosen = ordinary[random.integers(len(ordinary), size=sum(BATCH_SIZES))]
    held_out = val.inputs[chosen]
    synthetic = kind.synthetic_inputs(_REPLAYED, random)
    # Each concept's strongest example is checked too. For a prototype that is the image it was
    # copied from, where the distance is zero and rounding matters most.
    strongest = [g[0].example for g in groundings if g and g[0].example is not None]
    sources = np.intersect1d(np.array(strongest, int), train.ordinary_rows()).tolist()
    replayed = val.inputs[chosen[:_REPLAYED]] if exemplars else synthetic
    samples = [val.examples[row] for row in chosen[:_REPLAYED]] if exemplars else []
    expected = graph.run(replayed)
    grid = None
    if PATCH_SIMILARITIES in expected:
        rows, columns = expected[PATCH_SIMILARITIES].shape[2:]
        grid = PatchGrid(rows=rows, columns=columns, window=model.patch_window)

    with draft_bundle(folder) as draft:
        with progress.bar("export to ONNX"):
            graph.write_onnx(draft.path / MODEL_FILE, held_out[:2])
            session = cpu_session(draft.path, spec)
        checked = [*held_out, *synthetic, *map(train.inputs.__getitem__, sources)]
        metrics["onnx_logit_difference"] = check_parity(graph, session, checked)
        logits, run = dict[Split, np.ndarray](), runner_for(session, spec)
        for name in feed.held_out:
            split = dataset.splits[name]
            if name == "test" or (out_of_fold := model.out_of_fold()) is None:
                logits[name] = one_output(run, LOGITS, split.inputs, f"evaluate: {name}")
                metrics |= target.metrics(name, logits[name], split.labels)
            else:
                scale = target.spec.scale / float(model.temperature)
                logits[name] = out_of_fold[-len(split) :].cpu().numpy() * scale + target.spec.mean
        warn_of_gap(dataset, model.recipe, target, logits)
        metrics["temperature"] = float(model.temperature)

        concepts = statistics.with_ranges(model.describe_concepts(expected[ACTIVATIONS].shape[1]))
        if exemplars:
            store = ExemplarStore(spec, train, target, grid)
            concepts = [
                concept.model_copy(update={"exemplars": tuple(map(store.add, shown))})
                for concept, shown in zip(concepts, groundings, strict=True)
            ]
            if store.files:
                draft.write_exemplars(store.files)
        answers = {name: expected[name] for name in (LOGITS, ACTIVATIONS, NOVELTY)}
        draft.write_arrays(REPLAY_FILE, {spec.tensor_name: replayed} | answers)
        draft.write_arrays(PROFILE_FILE, statistics.profile()._asdict())
        write_curves(draft.path, checkpoint.curves)
        for file, arrays in model.attachments().items():
            draft.write_arrays(file, arrays)
        manifest = Manifest(
            name=folder.name,
            family=model.name,
            input=kind.served_spec(train.inputs, samples),
            label_column=checkpoint.label_column,
            classes=dataset.classes,
            target=target.spec,
            concepts=tuple(concepts),
            fixed_relevances=len(expected[RELEVANCES]) == 1,
            term_order=model.term_order,
            always_shown=model.always_shown,
            patch_grid=grid,
            has_exemplar_distances=EXEMPLAR_DISTANCES in expected,
            has_spans=TOKEN_SPANS in expected,
            precision=precision,
            named_concepts=statistics.named_concepts(concepts),
            takes_activations=model.takes_activations,
            novelty_threshold=statistics.novelty_threshold,
            metrics=dict(sorted(metrics.items())),
            provenance=_provenance(model, dataset),
        )
        top_terms = add_top_terms(draft.path / MODEL_FILE, manifest)
        _warn_of_lost_revisions(folder)
        return publish(draft, manifest.model_copy(update={"top_terms": top_terms}))


def _convert_precision(model: Family, feed: Feed, precision: Precision) -> Feed:
    """Converts the model's backbone in place, and returns a feed of its new features."""
    sample = feed.sample("train", _CALIBRATION_IMAGES).numpy()
    with progress.bar(f"convert to {precision}"):
        convert_backbones(model.cpu(), precision, feed.dataset.splits["train"].inputs[sample])
    feed = Feed(model, feed.dataset, model.recipe, disk_cache=False)
    model.reanchor(feed)
    return feed


def _warn_of_lost_revisions(folder: Path) -> None:
    with suppress(BundleError):  # there may be no earlier version
        latest = open_bundle(folder)
        if changes := latest.manifest.provenance.changes:
            progress.say(
                f"The new version lacks what was done to version {latest.version} after "
                f"training: {'; '.join(changes)}. To keep names and disabled concepts, "
                f"use --from {as_given(latest.path)}."
            )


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
