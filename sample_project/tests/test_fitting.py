import pytest
import torch
from splatter import Splats, fit


def test_fitting_cuts_the_error(device):
    target = torch.full((24, 32, 3), 0.2, device=device)
    target[6:18, 8:20] = torch.tensor([0.9, 0.6, 0.1])
    errors = list(fit(Splats(100, 24, 32).to(device), target, steps=60))
    assert errors[-1] < errors[0] / 30


@pytest.mark.parametrize("own_image", [False, True])
def test_the_command_writes_its_pictures(tmp_path, capsys, own_image):
    images = pytest.importorskip("PIL.Image")
    from splatter.command import main

    images.new("L", (90, 60), 200).save(tmp_path / "grey.png")
    image = [str(tmp_path / "grey.png")] if own_image else []
    main([*image, "--size=48", "--splats=50", "--steps=5", f"--output={tmp_path}"])
    assert "PSNR" in capsys.readouterr().out
    sizes = [images.open(tmp_path / f"{name}.png").size for name in ("target", "before", "after", "comparison")]
    assert sizes == [(48, 32), (48, 32), (48, 32), (144, 32)]
