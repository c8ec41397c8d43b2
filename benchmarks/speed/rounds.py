"""Measuring in turns, since a shared machine's speed drifts by more than most differences."""

from collections.abc import Callable, Mapping

import numpy as np


class Rounds:
    def __init__(self, measures: Mapping[str, Callable[[], float]], count: int, unit: str) -> None:
        """Runs and prints them: each one's median, and its range."""
        self.figures = {name: [] for name in measures}
        random, names = np.random.default_rng(0), list(measures)
        for _ in range(count):
            for index in random.permutation(len(names)):
                self.figures[names[index]].append(measures[names[index]]())
        for name, figures in self.figures.items():
            low, median, high = map(_shown, np.percentile(figures, [0, 50, 100]))
            print(f"  {name:<44}{median:>9} {unit}  ({low} to {high})", flush=True)

    def best(self, names: list[str]) -> str:
        return max(names, key=lambda name: np.median(self.figures[name]))

    def ratio(self, ours: str, theirs: str) -> None:
        """Prints the median of the ratios within each round, and their quartiles."""
        ratios = np.divide(self.figures[ours], self.figures[theirs])
        low, median, high = np.percentile(ratios, [25, 50, 75])
        print(f"  {ours} ÷ {theirs}: {median:.3f}  ({low:.2f} to {high:.2f})", flush=True)


def _shown(figure: float) -> str:
    return (
        f"{figure:,.0f}" if figure >= 1000 else f"{figure:.1f}" if figure >= 10 else f"{figure:.2f}"
    )
