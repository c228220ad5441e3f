import math
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rllib_mbmpo.nets import kernels
from rllib_mbmpo.nets.networks import ACTIVATIONS


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    stacks=st.integers(1, 3),
    rows=st.integers(1, 19),
    depth=st.integers(1, 9),
    width=st.sampled_from([1, 7, 16, 83, kernels.WIDEST + 1]),
    start_rows=st.sampled_from(["none", "one", "all"]),
    turned=st.tuples(st.booleans(), st.booleans()),
)
def test_a_product_fills_its_place_and_no_other(stacks, rows, depth, width, start_rows, turned):
    torch.manual_seed(0)
    left, right = (
        values.mT.contiguous().mT if is_turned else values
        for values, is_turned in zip(
            (torch.randn(stacks, rows, depth), torch.randn(stacks, depth, width)),
            turned,
            strict=True,
        )
    )
    start = {"one": torch.randn(1, 1, width), "all": torch.randn(stacks, rows, width)}.get(
        start_rows
    )
    memory, expected = (torch.full((stacks, rows + 2, width + 2), 7.0) for _ in range(2))
    expected[:, 1:-1, 1:-1] = left @ right + (0 if start is None else start)
    kernels.product(left, right, start, memory[:, 1:-1, 1:-1])()
    torch.testing.assert_close(memory, expected)


@pytest.mark.parametrize(
    "shapes", [[(2, 4, 5), (2, 6, 5)], [(3, 3, 5), (2, 6, 5)], [(2, 3, 5), (2, 6, 4)]]
)
def test_tensors_that_do_not_fit_are_refused(shapes):
    right, out = map(torch.zeros, shapes)
    with pytest.raises(RuntimeError, match="shapes"):
        kernels.product(torch.ones(2, 6, 3), right, None, out)()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_holds_far_out_and_keeps_nan(name):
    far = torch.tensor([-1e20, -200.0, 200.0, 1e20, math.nan])
    x = torch.cat([torch.linspace(-40.01, 40, 995), far]).view(1, -1, 20).requires_grad_()
    expected = ACTIVATIONS[name](x.clone())
    (slopes,) = torch.autograd.grad(expected.sum(), x)
    values, derivatives = x.detach().clone(), torch.empty_like(x)
    kernels.activate(20, name, False, False, True)(values, derivatives)()
    torch.testing.assert_close(values, expected, atol=1e-6, rtol=1e-6, equal_nan=True)
    torch.testing.assert_close(derivatives.flatten()[:-1], slopes.flatten()[:-1], atol=1e-5, rtol=0)


def test_fourier_features_hold_over_all_that_an_input_may_be():
    x, out = torch.linspace(-10, 10, 3_000).view(1, -1, 3), torch.empty(1, 1_000, 7)
    kernels.copy(3, 2)(x, out)()
    phases = kernels.FOURIER_FREQUENCY * x[..., :2]
    expected = torch.cat([x, phases.sin(), phases.cos()], dim=-1)
    torch.testing.assert_close(out, expected, atol=2e-6, rtol=0)


OLDER_CPU = """
import sys, llvmlite.binding as llvm, torch
features = llvm.get_host_cpu_features()
features.update((name, False) for name in list(features) if name.startswith(sys.argv[1]))
llvm.get_host_cpu_features, llvm.get_host_cpu_name = lambda: features, lambda: "x86-64"
from rllib_mbmpo.nets import jit, networks
network = networks.MLP((5, 27, 27, 3), skip=True, layer_norm=True, residual=True, fourier_inputs=2)
weights, x = network.initial(2, torch.manual_seed(0)).requires_grad_(), torch.randn(2, 13, 5)
ways = [way(network.unpack(weights), x).square().mean() for way in (network, network.plain)]
torch.testing.assert_close(*(torch.autograd.grad(way, weights) for way in ways))
assert jit.LANES <= int(sys.argv[2])
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="These are x86's features.")
@pytest.mark.parametrize(("missing", "lanes"), [("avx512", 8), ("avx", 4)])
def test_a_cpu_with_narrower_registers_gets_the_same_gradient(missing, lanes):
    subprocess.run([sys.executable, "-c", OLDER_CPU, missing, str(lanes)], check=True)
