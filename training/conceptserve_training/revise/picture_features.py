"""The backbone's features of the pictures that a revision uses, with and without a pasted mark."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from conceptserve.errors import InvalidInputError
from conceptserve.runtime.sessions import Outputs
from conceptserve_training import progress
from conceptserve_training.data.dataset import Encoded
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.inputs.images.marks import Mark
from conceptserve_training.revise.patch_graph import Backbone, Rest

_BATCH = 4


class Pictures:
    """Some `rows` of a split. The backbone is slow and the rest is quick, so it runs only once."""

    def __init__(self, backbone: Backbone, data: Encoded, rows: np.ndarray, title: str) -> None:
        self.data, self.rows, self.labels = data, rows, data.labels[rows]
        self.features = DiskArray((len(rows), *backbone.shape), "float32")
        for part in progress.batches(title, len(rows), _BATCH):
            self.features[part] = backbone.run(np.stack(list(map(self._picture, rows[part]))))

    def __len__(self) -> int:
        return len(self.rows)

    def each(self, rest: Rest, prototypes: np.ndarray | None = None) -> Iterator[Outputs]:
        for part in progress.batches("", len(self), _BATCH):
            yield rest.run(self.features[part], prototypes)

    def output(self, rest: Rest, name: str) -> np.ndarray:
        return np.concatenate([outputs[name] for outputs in self.each(rest)])

    def _picture(self, row: int) -> np.ndarray:
        return self.data.inputs[row]


class Pasted(Pictures):
    """Copies with the mark of up to `most` of the `plain` pictures, from those that lack it.

    `moved` is how often a mark that keeps its place is put elsewhere all the same.
    """

    def __init__(
        self,
        backbone: Backbone,
        plain: Pictures,
        mark: Mark,
        most: int,
        title: str,
        moved: float = 0,
    ) -> None:
        self.mark, self._moved, self._random = mark, moved, np.random.default_rng(0)
        order = self._random.permutation(len(plain)).tolist()
        lacking = (i for i in order if mark.locate(plain.data.inputs[plain.rows[i]]) is None)
        self.plain, self.originals = plain, np.sort(list(islice(lacking, most)))
        self.masks: list[np.ndarray] = []  # of where it was pasted
        if not len(self.originals):
            raise InvalidInputError(
                f"all {len(plain)} pictures of a split have the mark; expected some without it. "
                "What every class has can't tell them apart, so it needs no revision"
            )
        super().__init__(backbone, plain.data, plain.rows[self.originals], title)

    def _picture(self, row: int) -> np.ndarray:
        anywhere = self.mark.moves or self._random.random() < self._moved
        picture, mask = self.mark.paste(self.data.inputs[row], self._random, anywhere)
        self.masks.append(mask)
        return picture
