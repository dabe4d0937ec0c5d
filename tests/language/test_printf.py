import ctypes

import torch

SOURCE = r"""
[AutoPyBindCUDA] [CUDAKernel] void show(TensorView<float> x)
{
    printf("%d|%5.1f|%f|%lu|%x|%c|%s|100%%|%g|caf\u00e9\n", x[0], x[0], 2, 1ull << 40, 255, 65, "a%b", float2(x[0], 3));
}
"""


def test_arguments_are_converted_to_fit_the_format(load_text, device, capfd):
    load_text(SOURCE).show(x=torch.tensor([1.5], device=device)).launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
    if device == "cuda":
        torch.cuda.synchronize()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "1|  1.5|2.000000|1099511627776|ff|A|a%b|100%|1.5 3|café\n"
