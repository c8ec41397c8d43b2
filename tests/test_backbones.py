"""Input sizes, tiles, middle layers, and weights from the user's own disk."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from conceptserve import InvalidInputError
from conceptserve.bundle.manifest import ImageSpec
from conceptserve_training.families.protopnet import ProtoPNetRecipe
from conceptserve_training.networks.backbones import BackboneRecipe
from conceptserve_training.networks.tiling import Tiling
from conceptserve_training.networks.trunks import PooledBackbone, TrunkRecipe


def images(width, height):
    return ImageSpec(height=height, width=width, channels=3)


def patches(backbone, image):
    return backbone.patches(backbone.frozen(image))


def noise(spec):
    random = torch.Generator().manual_seed(0)
    return torch.randint(256, (2, *spec.shape), dtype=torch.uint8, generator=random)


@pytest.mark.parametrize(
    ("settings", "typical", "expected"),
    [
        ({}, (4000, 3000), (224, 224)),
        ({}, (1600, 400), (448, 112)),
        ({"backbone": "resnet10t"}, (300, 1200), (96, 352)),
        ({"backbone": "swin_tiny_patch4_window7_224"}, (1600, 400), (224, 224)),
        ({"image_size": [280, 140]}, (500, 500), (280, 140)),
        ({"normal": "ok"}, (32, 32), (224, 224)),
        ({"normal": "ok"}, (265, 315), (448, 448)),
        ({"normal": "ok"}, (700, 700), (700, 700)),
        ({"normal": "ok"}, (8000, 2000), (1792, 448)),
    ],
)
def test_the_size_is_chosen_from_the_data(settings, typical, expected):
    spec = ProtoPNetRecipe.from_settings(settings).image_spec(images(*typical))
    assert (spec.width, spec.height) == expected


@pytest.mark.parametrize("grid", [(8, 8), (8, 9), (5, 23), (20, 31)])
def test_tiles_give_each_cell_its_own_features_from_away_from_their_edges(grid):
    tiling = Tiling(grid, side=8, patch=1)
    numbered = torch.arange(grid[0] * grid[1]).float().view(1, 1, *grid)
    tiles = tiling.cut(numbered)
    assert tiling.join(tiles.flatten(3).mT).flatten().equal(numbered.flatten())

    is_edge = torch.ones_like(tiles)
    is_edge[..., 2:-2, 2:-2] = 0
    assert not tiling.join(is_edge.flatten(3).mT).view(grid)[2:-2, 2:-2].any()


@pytest.mark.parametrize("tuned_blocks", [0, 1, "all"])
def test_a_tiled_transformer_sees_a_change_only_in_the_tiles_that_hold_it(tuned_blocks):
    spec = images(320, 96)
    recipe = BackboneRecipe(backbone="test_vit", tile_size=128, tuned_blocks=tuned_blocks)
    backbone, image = recipe.new_backbone(spec).eval(), noise(spec)
    assert backbone.grid == (6, 20)
    changed = image.clone()
    changed[0, 32:48, 304:] = 0
    gaps = (patches(backbone, changed) - patches(backbone, image)).norm(dim=2).view(2, 6, 20)
    assert divmod(int(gaps[0].argmax()), 20) == (2, 19)
    assert not gaps[0, :, :12].any()
    assert not gaps[1].any()


@pytest.mark.parametrize(("name", "grid"), [("test_vit", (4, 8)), ("resnet10t", (4, 8))])
def test_a_middle_layer_gives_that_layers_features(name, grid):
    spec = images(128, 64)
    whole = BackboneRecipe(backbone=name).new_backbone(spec)
    middle = BackboneRecipe(backbone=name, feature_layer="middle").new_backbone(spec)
    middle.load_state_dict(whole.state_dict(), strict=False)
    image = noise(spec)
    (expected,) = whole.net.forward_intermediates(
        whole.scaling(image), indices=[3], norm=True, intermediates_only=True
    )
    assert middle.grid == grid
    torch.testing.assert_close(patches(middle, image), expected.flatten(2).mT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "test_vit", "feature_layer": 7}, "got 7; test_vit has 1 to 6"),
        ({"backbone": "test_vit", "image_size": [64, 40]}, "test_vit can't take 64 × 40 pixels"),
        ({"backbone": "small-cnn", "tile_size": 32}, "tile_size: expected a pretrained backbone"),
    ],
)
def test_a_setting_that_the_backbone_cannot_follow_is_refused(settings, message):
    recipe = BackboneRecipe.from_settings(settings)
    with pytest.raises(InvalidInputError, match=message):
        recipe.new_backbone(recipe.image_spec(images(64, 64)))


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(
        "conceptserve_training.networks.pretrained.downloaded_weights",
        lambda *_, **__: pytest.fail("it went to the hub"),
    )


def loaded(spec, **settings):
    backbone = BackboneRecipe.from_settings(settings).new_backbone(spec)
    backbone.load_pretrained()
    return backbone


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("name", ["test_vit", "resnet10t"])
def test_own_weights_load_however_they_were_saved(name, tmp_path):
    net, spec = timm.create_model(name, num_classes=3).eval(), images(160, 160)
    state = net.state_dict()
    save_file(state, tmp_path / "plain.safetensors")
    torch.save(state, tmp_path / "plain.pth")
    wrapped = {"epoch": 3, "state_dict": {f"module.{key}": t for key, t in state.items()}}
    torch.save(wrapped, tmp_path / "parallel.pt")
    for file in tmp_path.iterdir():
        backbone = loaded(spec, backbone=name, backbone_weights=str(file))
        x = backbone.scaling(noise(spec))
        torch.testing.assert_close(backbone.net.forward_features(x), net.forward_features(x))


@pytest.mark.usefixtures("offline")
def test_a_folder_names_its_network_and_scaling_and_suits_another_size(tmp_path):
    net = timm.create_model("test_vit")
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_vit", "pretrained_cfg": {"mean": [0.2] * 3, "std": [0.4] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    recipe = BackboneRecipe.from_settings({"backbone": str(tmp_path)})
    assert (recipe.backbone, recipe.backbone_weights) == ("test_vit", str(tmp_path))
    backbone = loaded(images(96, 48), backbone=str(tmp_path))
    assert backbone.net.patch_embed.proj.weight.equal(net.patch_embed.proj.weight)
    assert backbone.scaling.mean.flatten().tolist() == pytest.approx([51] * 3)


@pytest.mark.usefixtures("offline")
def test_another_familys_weights_are_refused_before_timm_renames_them(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), file := tmp_path / "vit.pt")
    with pytest.raises(InvalidInputError, match="weights of test_convnext"):
        loaded(images(64, 64), backbone="test_convnext", backbone_weights=str(file))


def test_a_crop_of_long_images_still_suits_the_backbone():
    recipe = TrunkRecipe(backbone="test_vit", crop=0.5)
    assert PooledBackbone(recipe.image_spec(images(600, 200)), recipe, 0.5).backbone.grid == (5, 5)


@pytest.mark.usefixtures("offline")
def test_weights_that_do_not_fit_are_refused(tmp_path):
    other = timm.create_model("test_efficientnet")
    torch.save(other.state_dict(), tmp_path / "other.pt")
    torch.save(other, tmp_path / "object.pt")
    for file, message in [
        ("other.pt", r"lacks \d+ of the \d+ weights of resnet10t"),
        ("object.pt", "A pickled model object is never loaded"),
        ("absent.pt", "found nothing at"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            loaded(images(64, 64), backbone="resnet10t", backbone_weights=str(tmp_path / file))
    with pytest.raises(InvalidInputError, match="--backbone resnet50 --set backbone_weights="):
        loaded(images(64, 64), backbone=str(tmp_path / "other.pt"))


def test_middle_features_are_means_around_the_centre_of_two_lower_blocks():
    spec = images(80, 48)
    trunk = PooledBackbone(spec, TrunkRecipe(backbone="test_vit", middle_features=True))
    net, x = trunk.backbone.net, trunk.backbone.scaling(image := noise(spec))
    last, lower = net.forward_intermediates(x, indices=[1, 3], norm=True, output_fmt="NLC")
    weights = trunk.backbone.centre_weights
    assert divmod(int(weights.argmax()), 5) == (1, 2)
    expected = [last[:, 0], last[:, 1:].mean(1), *(weights[0] @ own for own in lower)]
    torch.testing.assert_close(trunk.frozen(image), torch.cat(expected, dim=1))
