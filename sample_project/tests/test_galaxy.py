import pytest
import torch
from galaxy import colliding_discs, ops

SOFTENING = 0.05
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def stars(request):
    return colliding_discs(100, request.param)


def test_accelerations_match_torch(stars):
    bodies = stars.bodies.double()
    offsets = bodies[None, :, :3] - bodies[:, None, :3]
    weights = bodies[:, 3] * (offsets.square().sum(2) + SOFTENING**2) ** -1.5
    expected = (offsets * weights[:, :, None]).sum(1)
    torch.testing.assert_close(ops.accelerations(stars.bodies), expected.float(), rtol=1e-4, atol=1e-4)


def test_stars_move_and_energy_is_kept(stars):
    start, energy = stars.bodies.clone(), stars.energy()
    for _ in range(100):
        stars.step(0.01)
    assert (stars.bodies - start).abs().max() > 0.5
    assert stars.energy() == pytest.approx(energy, rel=1e-3)


def test_the_picture_holds_all_the_mass(stars):
    image = ops.density(stars.bodies, 3.0, 8, 16)
    assert image.shape == (8, 16)
    torch.testing.assert_close(image[:, :8].sum(), stars.bodies[:100, 3].sum())
    torch.testing.assert_close(image[:, 8:].sum(), stars.bodies[100:, 3].sum())
