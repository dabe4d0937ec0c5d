from autodiff.random_derivatives import disagreements


def test_random_kernels_agree_in_both_modes_and_with_finite_differences(device):
    assert disagreements(range(2 if device == "cpu" else 4), device) == []
