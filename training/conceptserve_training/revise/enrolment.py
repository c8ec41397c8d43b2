"""Adding a class to a centroid model from a few examples, as its next version. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    BATCH_AXIS,
    BIAS,
    CENTROIDS_FILE,
    EMBEDDING,
    EXEMPLAR_DISTANCES,
    EXEMPLARS_FILE,
    LOGITS,
    MODEL_FILE,
    NOVELTY,
    RELEVANCES,
    REPLAY_FILE,
    TargetSpec,
)
from conceptserve.bundle.reading import Bundle, open_bundle
from conceptserve.errors import InvalidInputError, quoted
from conceptserve.tables.cells import canonical
from conceptserve_training.data.dataset import Grounding
from conceptserve_training.evaluation.outputs import embed, require_centroids
from conceptserve_training.exporting.exemplars import ExemplarStore, read_exemplar_files
from conceptserve_training.exporting.graph_editing import append_steps
from conceptserve_training.fitting.centroids import Centroids, pick_support
from conceptserve_training.inputs.encoding import encode
from conceptserve_training.revise.new_examples import new_examples
from conceptserve_training.revise.revisions import draft_copy, model_folder, publish_revision
from conceptserve_training.targets.classification import Classification


@dataclass(frozen=True)
class Enrolment:
    bundle: Path
    label: str
    images: int
    texts: int
    recognised: int | None  # by leave-one-out among the examples; None if there is only one
    nearest_class: str


def enroll(
    bundle: Path,
    label: str,
    given: Sequence[str | Path],
    out: Path | None,
    exemplars: bool,
    text: str | None = None,
) -> Enrolment:
    """Writes a version in which every existing class keeps its logit."""
    old = open_bundle(bundle)
    require_centroids(old, "enroll")
    manifest, label = old.manifest, label.strip()
    if manifest.target.positive is not None:
        raise InvalidInputError(
            f"{old.name!r} decides between two classes by a threshold, so it can't take a third; "
            "train it again without --positive"
        )
    if not label or canonical(label) in map(canonical, manifest.classes):
        raise InvalidInputError(
            f"got the class {quoted(label)}; expected a name that {old.name!r} doesn't have yet"
        )
    folder = model_folder(old, out)
    examples = new_examples(manifest, label, given, text)
    target = Classification(TargetSpec(), [label])
    encoded = encode(examples, manifest.input, target)
    embeddings = embed(old, encoded.inputs)

    before, shown = Centroids(**old.arrays(CENTROIDS_FILE)), pick_support(embeddings)
    head = before._replace(
        centroids=np.concatenate([before.centroids, embeddings.mean(0, keepdims=True)]),
        support=np.concatenate([before.support, embeddings[None, shown]]),
    )
    # The new concept has no training range, so it takes one that spans all the others'.
    ends = [end for other in manifest.concepts for end in other.seen or ()]
    concept = head.describe(-1, label)
    seen = (min(ends), min(max(ends), concept.offset)) if ends else None
    concept = concept.model_copy(update={"seen": seen})
    store = ExemplarStore(manifest.input, encoded, target, grid=None)
    has_files = EXEMPLARS_FILE in manifest.files
    # Without exemplars, the data is private.
    if exemplars and (has_files or any(one.exemplars for one in manifest.concepts)):
        activations = dict(zip(shown, head.support_activations()[-1].tolist(), strict=True))
        kept = [store.add(Grounding(example=i, activation=a)) for i, a in activations.items()]
        concept = concept.model_copy(update={"exemplars": tuple(kept)})

    kind, count = manifest.input.kind, len(examples)
    change = f"enrolled {label!r} into version {old.version} from {count} {kind}s"
    fields = {
        "classes": (*manifest.classes, label),
        "concepts": (*manifest.concepts, concept),
        "metrics": {"temperature": float(head.temperature)},  # the others are out of date
    }
    with draft_copy(old, folder) as draft:
        onnx.save(_with_head(onnx.load(old.path / MODEL_FILE), head), draft.path / MODEL_FILE)
        draft.write_arrays(CENTROIDS_FILE, head._asdict())
        draft.write_arrays(REPLAY_FILE, _extended_replay(old, head))
        if has_files:
            draft.write_exemplars(read_exemplar_files(old) | store.files)
        published = publish_revision(draft, old, change, **fields)
    nearest = int(np.square(before.centroids - head.centroids[-1]).sum(1).argmin())
    recognised = _recognised(embeddings, before.centroids)
    images, texts = (0, count) if kind == "text" else (count, 0)
    return Enrolment(published, label, images, texts, recognised, manifest.classes[nearest])


def _with_head(model: onnx.ModelProto, head: Centroids) -> onnx.ModelProto:
    """Replaces all steps after the embedding with what `ProtoNet.evidence` computes from it."""
    (classes, shown, depth), scale = head.support.shape, 1 / head.temperature
    support = head.support.reshape(-1, depth)
    constants = {
        "centroids": 2 * head.centroids.T,
        "support": -2 * support.T,
        "support_lengths": np.square(support).sum(1),
        "spread": head.spread,
        "typical": head.typical(),
        "scale": scale,
        "identity": scale * np.eye(classes)[None],
        "bias": -scale * np.square(head.centroids).sum(1),
    }
    constants = {name: np.asarray(value, np.float32) for name, value in constants.items()}
    constants |= {"axis": np.array([1]), "shape": np.array([-1, classes, shown])}
    steps = f"""
        $length = ReduceSumSquare({EMBEDDING}, $axis)
        $nearness = Sub($spread, $length)
        $products = MatMul({EMBEDDING}, $centroids)
        {ACTIVATIONS} = Add($products, $nearness)
        {RELEVANCES} = Identity($identity)
        {BIAS} = Identity($bias)
        $terms = Mul({ACTIVATIONS}, $scale)
        {LOGITS} = Add($terms, $bias)
        $squares = Sub($typical, {ACTIVATIONS})
        {NOVELTY} = ReduceMin<keepdims = 0>($squares, $axis)
        $partial = Gemm({EMBEDDING}, $support, $support_lengths)
        $distances = Add($partial, $length)
        {EXEMPLAR_DISTANCES} = Reshape($distances, $shape)"""
    outputs = [
        f"float[{BATCH_AXIS}, {classes}] {LOGITS}",
        f"float[{BATCH_AXIS}, {classes}] {ACTIVATIONS}",
        f"float[1, {classes}, {classes}] {RELEVANCES}",
        f"float[{classes}] {BIAS}",
        f"float[{BATCH_AXIS}, {classes}, {shown}] {EXEMPLAR_DISTANCES}",
    ]
    return append_steps(model, steps, constants, outputs)


def _extended_replay(old: Bundle, head: Centroids) -> dict[str, np.ndarray]:
    """Adds the new class to the stored outputs. The graph must still reproduce the old ones."""
    replay = old.replay()
    embeddings = embed(old, replay[old.manifest.input.tensor_name])
    distances = np.square(embeddings - head.centroids[-1]).sum(1, keepdims=True)
    added = {
        ACTIVATIONS: head.typical()[-1] - distances,
        LOGITS: (head.spread - distances) / head.temperature,
    }
    replay[NOVELTY] = np.minimum(replay[NOVELTY], distances[:, 0])
    return replay | {name: np.hstack([replay[name], column]) for name, column in added.items()}


def _recognised(embeddings: np.ndarray, other_centroids: np.ndarray) -> int | None:
    if len(embeddings) < 2:
        return None
    others = (embeddings.sum(0) - embeddings) / (len(embeddings) - 1)
    own = np.square(embeddings - others).sum(1)
    nearest = [np.square(other_centroids - embedding).sum(1).min() for embedding in embeddings]
    return int((own < nearest).sum())
