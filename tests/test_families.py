from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F

from conceptserve import InvalidInputError
from conceptserve.bundle.manifest import ColumnSpec, ImageSpec, TableSpec, TargetSpec
from conceptserve_training.data.sources import read_source
from conceptserve_training.families.protopnet import ProtoPNet, ProtoPNetRecipe
from conceptserve_training.families.senn import Senn, SennRecipe, robustness_residual
from conceptserve_training.family import Task
from conceptserve_training.fitting.sparse_head import fit_sparse_head
from conceptserve_training.inputs.encoding import encode_splits
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.inputs.splits import split_examples
from conceptserve_training.loop.trainer import fit
from conceptserve_training.networks import dinov2
from conceptserve_training.networks.backbones import BackboneRecipe
from conceptserve_training.targets.classification import Classification
from conceptserve_training.targets.target import HeldOut

TABLE = TableSpec(columns=tuple(ColumnSpec(name=name) for name in "abc"))
GREY = ImageSpec(height=16, width=16, channels=1)
CLASSES = tuple("0123")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def prepare(digit_folders):
    def build(family, recipe, spec=GREY, every=1):
        splits = split_examples(read_source(digit_folders), recipe)
        splits = {name: splits[name][::every] for name in ("train", "val")}
        model = family(Task(spec=spec, classes=CLASSES, examples=len(splits["train"])), recipe)
        return model.eval(), Feed(model, encode_splits(splits, spec, model.target), recipe)

    return build


def fit_temperature(logits, labels):
    target = Classification(TargetSpec(), map(str, range(logits.shape[1])))
    return target.temperature(HeldOut(logits.numpy(), labels.numpy()))


def senn(spec, **settings):
    return Senn(Task(spec=spec, classes=CLASSES, examples=100), SennRecipe(**settings))


@pytest.mark.parametrize(("spec", "shape"), [(TABLE, (3,)), (GREY, (1, 16, 16))])
def test_the_robustness_residual_is_the_papers(spec, shape):
    model = senn(spec)
    x, direction = torch.rand(5, *shape, requires_grad=True), torch.randn(5, 4)
    assert not robustness_residual(x, model.evidence(x), direction).any()  # θ starts constant

    torch.nn.init.normal_(model.relevance[1].weight)
    evidence = model.evidence(x)
    with_fixed_theta = replace(evidence, relevances=evidence.relevances.detach())
    gradient, linear_part = (
        torch.autograd.grad(model.logits(e), x, direction, retain_graph=True)[0].flatten(1)
        for e in (evidence, with_fixed_theta)
    )
    residual = robustness_residual(x, evidence, direction)
    assert residual.any()
    torch.testing.assert_close(residual, gradient - linear_part, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        evidence.relevances.sum(1).abs().max().item(), 0.0, atol=1e-4, rtol=0
    )


def test_the_robustness_penalty_keeps_theta_stable(prepare):
    def share(robustness):
        model, feed = prepare(Senn, SennRecipe(epochs=4, robustness=robustness))
        fit(model, feed)
        return model.diagnose(feed)["val_relevance_gradient_share"]

    assert share(1.0) < share(0.0) / 3


def test_senn_can_explain_by_some_columns():
    model = senn(TABLE, concepts=("c", "A"))
    assert [concept.name for concept in model.describe_concepts(2)] == ["a", "c"]
    assert model.evidence(torch.tensor([[1.0, 2, 3]])).activations.tolist() == [[1, 3]]
    with pytest.raises(InvalidInputError, match="concepts: got 'd'"):
        senn(TABLE, concepts=("d",))


def test_identical_prototypes_are_pushed_to_different_patches(prepare):
    model, feed = prepare(ProtoPNet, ProtoPNetRecipe(prototypes_per_class=5))
    model.prototypes.data[:] = model.prototypes.data[0]
    model.push(feed)
    images = model.sources[:, 0]
    assert len(images.unique()) == len(images) > 4
    assert (feed.labels("train")[images] == model.owners).all()
    for label in range(4):
        assert torch.pdist(model.prototypes[model.owners == label]).gt(0).all()


def test_a_class_gets_no_more_prototypes_than_it_has_images(prepare):
    model, feed = prepare(ProtoPNet, ProtoPNetRecipe(joint_epochs=1, prune=False), every=40)
    fit(model, feed)
    assert (model.owners.bincount(minlength=4) <= feed.labels("train").bincount()).all()


def test_pruning_drops_a_prototype_that_stands_for_another_class(prepare):
    model, feed = prepare(ProtoPNet, ProtoPNetRecipe(joint_epochs=5, prototypes_per_class=3))
    fit(model, feed)
    count = len(model.owners)
    model.prototypes.data[0] = model.prototypes.data[-1]
    model.prune(feed)
    assert len(model.owners) == count - 1
    assert torch.pdist(model.prototypes).gt(0).all()


def test_cluster_and_separation_are_distances_to_the_nearest_prototypes(prepare):
    model, feed = prepare(ProtoPNet, ProtoPNetRecipe(similarity="paper", prototypes_per_class=2))
    batch = feed.batch(torch.tensor([0]))
    x, label = batch.x, batch.labels
    squared = torch.cdist(model.embedded(x)[0], model.prototypes).square()
    losses = model.losses(batch)
    torch.testing.assert_close(losses["cluster"], squared[:, model.owners == label].min())
    torch.testing.assert_close(losses["separation"], squared[:, model.owners != label].min())


@pytest.mark.parametrize("signed", [False, True])
def test_the_sparse_head_gives_exact_zeros(signed):
    labels = torch.arange(2).repeat(200)
    activations = torch.stack([labels + 0.3 * torch.randn(400), torch.randn(400)], dim=1)
    weights, bias = fit_sparse_head(
        activations,
        labels,
        torch.full((2, 2), 0.05),
        signed=signed,
        target=Classification(TargetSpec(), "ab"),
    )
    assert weights.sign().tolist() == [[-signed, 0], [1, 0]]
    assert (F.linear(activations, weights, bias).argmax(1) == labels).float().mean() > 0.9


def test_the_temperature_undoes_overconfidence_and_stays_finite_without_mistakes():
    logits = 2 * torch.randn(5000, 3)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.1)
    perfect = F.one_hot(torch.arange(2).repeat(24)).float()
    confidence = (perfect / fit_temperature(perfect, perfect.argmax(1))).softmax(1).max()
    assert confidence.item() == pytest.approx(49 / 50, abs=1e-3)


def create_backbone(name, spec, tuned_blocks):
    return BackboneRecipe(backbone=name, tuned_blocks=tuned_blocks).new_backbone(spec)


@pytest.mark.parametrize(
    ("name", "side", "grid"),
    [
        ("resnet10t", 64, 2),
        ("test_vit", 48, 3),
        ("test_efficientnet", 64, 2),
        ("swin_tiny_patch4_window7_224", 224, 7),
    ],
)
def test_a_backbone_gives_the_same_patches_wherever_it_is_cut(name, side, grid):
    spec = ImageSpec(height=side, width=side, channels=3)
    whole, tuned = create_backbone(name, spec, 0), create_backbone(name, spec, 1).train()
    tuned.load_state_dict(whole.state_dict())
    image = torch.randint(256, (2, *spec.shape), dtype=torch.uint8)
    patches = whole.patches(whole.frozen(image))
    assert patches.shape == (2, grid * grid, whole.width)
    torch.testing.assert_close(tuned.patches(tuned.frozen(image)), patches)


@pytest.mark.parametrize("backbone", ["test_vit", "resnet10t", "test_convnext"])
def test_the_joint_stage_trains_only_the_top_of_a_backbone(prepare, backbone):
    recipe = ProtoPNetRecipe(backbone=backbone, tuned_blocks=1, warm_epochs=1, joint_epochs=1)
    model, feed = prepare(ProtoPNet, recipe, ImageSpec(height=48, width=48, channels=3), every=8)
    before = {name: value.clone() for name, value in model.backbone.net.state_dict().items()}
    fit(model, feed)
    changed = [
        n for n, value in model.backbone.net.state_dict().items() if not value.equal(before[n])
    ]
    assert changed
    assert all(name.startswith(("blocks.5.", "norm.", "layer4.", "stages.3.")) for name in changed)
    assert not any("running" in name for name in changed)


def test_frozen_features_are_computed_once_for_each_view(prepare, monkeypatch):
    recipe = ProtoPNetRecipe(backbone="test_vit", cached_views=2, warm_epochs=3)
    model, feed = prepare(ProtoPNet, recipe, ImageSpec(height=32, width=32, channels=3), every=8)
    encode, seen = model.encode, []
    monkeypatch.setattr(model, "encode", lambda raw: seen.append(len(raw)) or encode(raw))
    fit(model, feed)
    assert sum(seen) == 3 * len(feed.labels("train")) + len(feed.labels("val"))
    first = torch.arange(4)
    assert not feed.take("train", first, view=1).equal(feed.take("train", first))


def test_a_photos_features_are_kept_until_its_pixels_or_the_weights_change(prepare, monkeypatch):
    recipe, spec = ProtoPNetRecipe(backbone="test_vit"), ImageSpec(height=80, width=80, channels=3)
    model, feed = prepare(ProtoPNet, recipe, spec, every=40)
    encode, seen, first = model.encode, [], torch.arange(4)
    monkeypatch.setattr(model, "encode", lambda raw: seen.append(len(raw)) or encode(raw))

    def computed_by_a_new_run():
        seen.clear()
        features = Feed(model, feed.dataset, recipe).take("train", first)
        images = torch.from_numpy(feed.dataset.splits["train"].inputs[:4])
        torch.testing.assert_close(features, encode(images), atol=1e-4, rtol=0)
        return sum(seen) - 1  # one blank image shows what `encode` does

    count = len(feed.labels("train"))
    assert [computed_by_a_new_run(), computed_by_a_new_run()] == [count, 0]
    feed.dataset.splits["train"].inputs[0, 0, 0] = 7
    assert computed_by_a_new_run() == 1
    model.backbone.net.norm.bias.data += 1
    assert computed_by_a_new_run() == count


def test_dinov2s_weights_are_renamed_to_fit_timm(monkeypatch):
    """The stand-in has the published file's names, so that the test needs no download."""
    ours = timm.create_model(dinov2.ARCHITECTURES[dinov2.NAME], num_classes=0, depth=1).state_dict()
    layer = "encoder.layer.0"
    published = {
        "embeddings.cls_token": ours["cls_token"],
        "embeddings.mask_token": torch.zeros(1),
        "embeddings.position_embeddings": ours["pos_embed"],
        **{f"{layer}.layer_scale{i}.lambda1": ours[f"blocks.0.ls{i}.gamma"] for i in (1, 2)},
    }
    for kind in ("weight", "bias"):
        published[f"embeddings.patch_embeddings.projection.{kind}"] = ours[
            f"patch_embed.proj.{kind}"
        ]
        published[f"layernorm.{kind}"] = ours[f"norm.{kind}"]
        published[f"{layer}.attention.output.dense.{kind}"] = ours[f"blocks.0.attn.proj.{kind}"]
        for part in ("norm1", "norm2", "mlp.fc1", "mlp.fc2"):
            published[f"{layer}.{part}.{kind}"] = ours[f"blocks.0.{part}.{kind}"]
        for part, third in zip(
            ("query", "key", "value"), ours[f"blocks.0.attn.qkv.{kind}"].chunk(3), strict=True
        ):
            published[f"{layer}.attention.attention.{part}.{kind}"] = third
    monkeypatch.setattr(dinov2, "hf_hub_download", lambda *_, revision: "")
    monkeypatch.setattr(dinov2, "load_file", lambda _: published)
    torch.testing.assert_close(dinov2.weights(dinov2.REVISION), dict(ours))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf"),
        ("resnet10t@abc123", "timm/resnet10t.c3_in1k@abc123"),
        ("resnet10t", "timm/resnet10t.c3_in1k"),
    ],
)
def test_pretrained_weights_come_from_a_pinned_commit(monkeypatch, capsys, name, expected):
    backbone, asked = create_backbone(name, ImageSpec(height=64, width=64, channels=3), 0), []

    def download(repository, **_):
        asked.append(repository)
        return timm.create_model(name.partition("@")[0]).state_dict()

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", download)
    backbone.load_pretrained()
    assert asked == [expected]
    assert ("which may change" in capsys.readouterr().err) == ("@" not in expected)


def test_the_small_cnn_ignores_a_background_only_if_all_classes_share_it():
    backbone = create_backbone("small-cnn", ImageSpec(height=18, width=35, channels=1), 0).eval()
    images = torch.full((3, 18, 35, 1), 90, dtype=torch.uint8)
    images[0, 5, 9] = images[2] = 255
    x = backbone.frozen(images)
    assert not backbone.find_background(x, torch.arange(3))
    assert backbone.patches(x).any(2).all()
    assert backbone.find_background(x[:2], torch.arange(2))
    assert backbone.patches(x)[0].unflatten(0, backbone.grid).any(2).nonzero().tolist() == [[1, 2]]
