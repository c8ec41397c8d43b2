"""conceptserve compare"""


def compare() -> None:
    """Compare two versions on labelled data."""
