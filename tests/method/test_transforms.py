import pytest
import torch
from torch.testing import assert_close

from fsaug.training.seeding import create_rng
from fsaug.transforms import apply_ada, crop, draw_ada, draw_crops, to_float, to_uint8
from tests.method.model_factories import create_random_images


def test_uint8_float_round_trip():
    values = torch.arange(256, dtype=torch.uint8)
    assert to_float(values)[[0, -1]].tolist() == [-1, 1]
    assert torch.equal(to_uint8(to_float(values)), values)


def test_full_scale_unrotated_crop_is_identity():
    images = to_float(create_random_images(4, 3))
    assert_close(crop(images, draw_crops(4, 1.0, 0.0, create_rng(0))), images)


@pytest.mark.parametrize("min_scale", [0.2, 0.8])
def test_crops_are_in_bounds_and_cover_area_range(min_scale):
    transforms = draw_crops(2000, min_scale, 0.0, create_rng(0))
    sides, centres = transforms[:, :, :2].diagonal(dim1=1, dim2=2), transforms[:, :, 2]
    areas, aspects = sides.prod(1), sides[:, 0] / sides[:, 1]
    assert (sides + centres.abs() <= 1 + 1e-6).all()
    assert [areas.min(), areas.max()] == pytest.approx([min_scale, 1], abs=0.01)
    assert 0.749 < aspects.min() < 0.9 and 1.1 < aspects.max() < 1.334


def test_rotations_cover_degree_range():
    transforms = draw_crops(2000, 1.0, 10.0, create_rng(0))
    angles = torch.atan2(transforms[:, 1, 0], transforms[:, 0, 0]).rad2deg()
    assert [angles.min(), angles.max()] == pytest.approx([-10, 10], abs=0.1)


def test_crop_preserves_uniform_background():
    white = torch.ones(8, 1, 32, 32)
    assert_close(crop(white, draw_crops(8, 0.9, 45.0, create_rng(0))), white)


@pytest.mark.parametrize("p", [0.0, 0.5, 1.0])
def test_ada_change_rate_matches_p(p):
    images = to_float(create_random_images(1000, 1))
    is_unchanged = (
        (apply_ada(images, draw_ada(1000, p, 32, create_rng(0))) == images).flatten(1).all(1)
    )
    expected = (1 - p / 2) * (1 - p * 3 / 4) * (1 - p * 80 / 81)
    assert float(is_unchanged.float().mean()) == pytest.approx(expected, abs=0.04)


def test_ada_copies_pixels_and_propagates_gradients():
    images = torch.arange(16 * 1024.0).view(16, 1, 32, 32).requires_grad_()
    augmented = apply_ada(images, draw_ada(16, 1.0, 32, create_rng(0)))
    augmented.sum().backward()
    use_counts = torch.bincount(augmented.detach().long().flatten(), minlength=images.numel())
    assert torch.equal(images.grad.flatten(), use_counts.float())
