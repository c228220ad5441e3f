import torch

from rllib_mbmpo.nets import kernels


def test_a_large_product_keeps_its_precision():
    left, right = torch.randn(2, 512, 128), torch.randn(2, 128, 128)
    with kernels.for_products(kernels.LARGE):
        found = left @ right
    assert (found - left.double() @ right.double()).abs().max() < 1e-3  # bfloat16 gives 0.1.


def test_torch_is_switched_for_large_products_alone_and_then_back(monkeypatch):
    monkeypatch.setattr(kernels, "_prepare_one_dnn", lambda: True)
    matmul = torch.backends.mkldnn.matmul
    before = matmul.fp32_precision
    with kernels.for_products(kernels.LARGE - 1):
        assert matmul.fp32_precision == before
    with kernels.for_products(kernels.LARGE):
        assert matmul.fp32_precision != before
    assert matmul.fp32_precision == before


def test_a_cpu_that_would_round_is_left_alone(monkeypatch):
    cpu = {"cpu_name": "AMD", "avx512_bf16": True, "amx_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert not kernels._prepare_one_dnn.__wrapped__()
