"""A bundle's manifest as the messages of ListModels, GetModel and GetConcept."""

from typing import TYPE_CHECKING, Any

from conceptserve.bundle.manifest import ConceptSpec
from conceptserve.errors import NotFoundError
from conceptserve.v1 import prediction_pb2 as pb

if TYPE_CHECKING:
    from conceptserve.predictor import Predictor


def summarise_model(predictor: "Predictor", **details: Any) -> pb.Model:
    bundle = predictor.bundle
    fields = bundle.manifest.model_dump(include={"family", "metrics", "takes_activations"})
    fields |= {"name": bundle.name, "version": bundle.version, "sha256": bundle.sha256}
    fields |= bundle.manifest.target.model_dump(include={"task", "positive", "thresholds"})
    return pb.Model(**fields, **details, device=predictor.device)


def describe_model(predictor: "Predictor", **details: Any) -> pb.Model:
    manifest = predictor.bundle.manifest
    named_concepts = [
        pb.NamedConcept(name=n.name, values=n.values, concept_ids=n.concepts, accuracy=n.accuracy)
        for n in manifest.named_concepts
    ]
    return summarise_model(
        predictor,
        classes=manifest.classes,
        concepts=[_concept(index, concept) for index, concept in enumerate(manifest.concepts)],
        named_concepts=named_concepts,
        **predictor.kind.description(),
        **details,
    )


def describe_concept(predictor: "Predictor", concept_id: int) -> pb.GetConceptResponse:
    """Unpacks the exemplars, so keep it off the event loop."""
    bundle = predictor.bundle
    concepts = bundle.manifest.concepts
    if not 0 <= concept_id < len(concepts):
        raise NotFoundError(
            f"concept_id: got {concept_id}; {bundle.name!r} has concepts 0 to {len(concepts) - 1}"
        )
    concept = concepts[concept_id]
    reply = pb.GetConceptResponse(concept=_concept(concept_id, concept))
    if predictor.shapes and not concept.gone:
        shape = predictor.shapes.of(concept_id)
        fields: dict[str, Any] = vars(shape) | {"axes": list(map(vars, shape.axes))}
        reply.shape.CopyFrom(pb.Shape(**fields))
    for stored in concept.exemplars:
        exemplar = reply.exemplars.add(
            label=stored.label,
            activation=stored.activation,
            synthetic=stored.synthetic,
            source_sha256=stored.source_sha256,
        )
        if stored.image and predictor.exemplars:
            exemplar.image = predictor.exemplars.read(stored.image)
        if stored.row:
            exemplar.row.update(stored.row)
        if stored.text:
            exemplar.text = stored.text
        if stored.span:
            exemplar.span.start, exemplar.span.end = stored.span
        if stored.box:
            box = exemplar.box
            box.x, box.y, box.width, box.height = stored.box
    return reply


def _concept(index: int, spec: ConceptSpec) -> pb.Concept:
    rule = pb.Rule(support=spec.rule.support, outcome=spec.rule.outcome) if spec.rule else None
    return pb.Concept(
        id=index,
        name=spec.name,
        group=spec.group,
        disabled=spec.disabled,
        importance=spec.importance,
        rule=rule,
        model_labelled=spec.model_labelled,
    )
