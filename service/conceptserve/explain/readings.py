"""Activations and table cells as a person reads them."""

from conceptserve.bundle.manifest import ConceptSpec
from conceptserve.inputs.decoding import Decoded
from conceptserve.inputs.rows import RowEncoder, as_text


def reading(concept: ConceptSpec, activation: float) -> str:
    amount = concept.offset + concept.gain * activation
    if concept.measure == "probability":
        return f"{amount:z.0%} likely"
    if concept.measure == "presence":
        return "yes" if amount > 0.5 else "no"
    return f"{concept.measure} {amount:z.2f}"


def cell_reading(rows: RowEncoder, decoded: Decoded, column: int) -> str:
    value = rows.read_back(decoded.tensor, column)
    return "unknown" if value is None or column in decoded.warnings else as_text(value)
