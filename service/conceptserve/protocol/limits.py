"""The limits on one call, which are the same on every transport."""

from conceptserve.errors import InvalidInputError, LimitError

MB = 2**20
MAX_BATCH_INPUTS = 4096
MAX_TABLE_ROWS = 65_536
MAX_TABLE_TEXTS = 2**22  # cells that aren't packed numbers
MAX_TABLE_CHARACTERS = 64 * MB
MAX_INTERVENTIONS = 4096
MAX_LIST_ITEMS = 65_536  # in any other list, such as a row's cells or a request's tensors
MAX_JSON_CONTAINERS = 262_144  # objects and arrays in one body
MAX_TENSOR_TEXTS = 2**20  # in one tensor's typed contents
MAX_TENSOR_CELLS = 2**22  # in all the tensors of a request that has one for each column
MAX_REPLY_BYTES = 64 * MB
MAX_FEEDBACK_BYTES = MB // 4
UNCOUNTED_BYTES = MB // 2  # a smaller body is parsed first and counted afterwards


def check_batch_size(count: int, limit: int = MAX_BATCH_INPUTS) -> None:
    if count > limit:
        raise too_many("inputs", count, limit)


def check_interventions(count: int) -> None:
    if count > MAX_INTERVENTIONS:
        raise too_many("interventions", count, MAX_INTERVENTIONS)


def too_many(what: str, count: int | str, limit: int) -> InvalidInputError:
    return InvalidInputError(f"{what}: got {count}; expected at most {limit} in one call")


def check_reply_size(
    size: float, advice: str = "lower top_k, or set omit_similarity_maps", margin: float = 1
) -> None:
    """`margin` allows for a size that is only a forecast."""
    if size > margin * MAX_REPLY_BYTES:
        raise LimitError(
            f"the reply would be about {size / MB:.0f} MiB, over the limit of "
            f"{MAX_REPLY_BYTES / MB:g}; send fewer inputs, {advice}"
        )
