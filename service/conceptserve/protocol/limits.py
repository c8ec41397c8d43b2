"""The limits on one call, which are the same on every transport."""

from conceptserve.errors import InvalidInputError, LimitError

MB = 2**20
MAX_BATCH_INPUTS = 4096
MAX_TABLE_ROWS = 65_536
MAX_REPLY_BYTES = 64 * MB


def check_batch_size(count: int) -> None:
    if count > MAX_BATCH_INPUTS:
        raise InvalidInputError(
            f"inputs: got {count}; expected at most {MAX_BATCH_INPUTS} in one call"
        )


def check_reply_size(
    size: float, advice: str = "lower top_k, or set omit_similarity_maps", margin: float = 1
) -> None:
    """`margin` allows for a size that is only a forecast."""
    if size > margin * MAX_REPLY_BYTES:
        raise LimitError(
            f"the reply would be about {size / MB:.0f} MiB, over the limit of "
            f"{MAX_REPLY_BYTES / MB:g}; send fewer inputs, {advice}"
        )
