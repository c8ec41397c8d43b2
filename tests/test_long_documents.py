"""Training on a few very long documents among short texts."""

import csv

import pytest
import torch

import made_up_reviews
from conceptserve.bundle.reading import open_bundle
from conceptserve_training.inputs import feed
from conceptserve_training.networks import text_encoder

PIECE = 1000  # tokens; the long documents have about 800


@pytest.fixture(scope="module")
def documents(reviews):
    with reviews.open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    for row in rows[1::20]:
        row[0] += " We came on Sunday." * 120
    path = reviews.with_name("documents.csv")
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize(
    ("family", "settings"),
    [("cbm", {"epochs": 3}), ("protopnet", {"joint_epochs": 2}), ("protonet", {"episodes": 10})],
)
def test_no_batch_is_padded_to_a_long_document(family, settings, documents, where, monkeypatch):
    monkeypatch.setattr(feed, "_PIECE_ON_CPU", PIECE)
    take, sizes = feed.Feed.take, []

    def measured(*arguments):
        x = take(*arguments)
        sizes.append(x.shape[:2])
        return x

    monkeypatch.setattr(feed.Feed, "take", measured)
    bundle = open_bundle(made_up_reviews.train(family, documents, settings, device="cpu", **where))
    assert max(count for count, places in sizes if places > 600) <= 3
    assert max(map(len, bundle.manifest.input.samples)) < 1000  # they are run at every start


def test_pieces_give_the_gradient_of_the_whole_batch(documents, tmp_path, monkeypatch):
    class StopError(Exception):
        pass

    def first_gradient(piece):
        found = []

        def stop(parameters, _):
            found.extend(p.grad.flatten() for p in parameters if p.grad is not None)
            raise StopError

        monkeypatch.setattr(feed, "_PIECE_ON_CPU", piece)
        monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", stop)
        folders = {"out": tmp_path / "models", "checkpoints": tmp_path / str(piece)}
        with pytest.raises(StopError):
            made_up_reviews.train("protopnet", documents, device="cpu", **folders)
        return torch.cat(found)

    def longest_first(self, batches):
        return torch.from_numpy((-self.dataset.splits["train"].inputs.sizes).argsort())

    monkeypatch.setattr(feed.Feed, "shuffled", longest_first)
    monkeypatch.setattr(text_encoder, "_TOKENS_AT_ONCE", 10**9)
    whole = first_gradient(10**9)
    assert whole.any()
    assert torch.allclose(first_gradient(PIECE), whole, atol=1e-4)
