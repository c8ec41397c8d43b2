"""Reporting every example that can't be read, in one error."""

from collections.abc import Sequence

from conceptserve.errors import InvalidInputError

_SHOWN = 100


def require_readable(problems: Sequence[str]) -> None:
    if not problems:
        return
    lines = "".join(f"\n  {problem}" for problem in problems[:_SHOWN])
    if len(problems) > _SHOWN:
        lines += f"\n  and {len(problems) - _SHOWN} more"
    many = f"{len(problems)} examples can't be read. Fix or remove them:{lines}"
    raise InvalidInputError(many if len(problems) > 1 else problems[0])
