"""What makes the worker fast must not change what it computes."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from layerbisect.reference.checkpoint import find_checkpoint
from layerbisect.reference.options import Options
from layerbisect.reference.replay import products
from layerbisect.reference.replay.optimiser import _with_gradients as with_gradients
from layerbisect.reference.replay.weights import Weights
from layerbisect.reference.session import Session
from torch.nn import functional


@pytest.fixture
def kernels():
    library = products.install()
    yield
    library._destroy()


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("rows", [0, 1, 4, 33])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_product_and_its_gradient_are_numpys(kernels, rows, has_bias):
    given, weight, bias = random(1, rows, 256).requires_grad_(), random(320, 256), random(320) * has_bias
    output = functional.linear(given, weight, bias if has_bias else None)
    output.sum().backward()
    np.testing.assert_allclose(output.detach(), given.detach().numpy() @ weight.numpy().T + bias.numpy(), atol=1e-4)
    np.testing.assert_allclose(given.grad[0], np.tile(weight.numpy().sum(0), (rows, 1)), atol=1e-4)


def test_each_expert_multiplies_its_own_rows(kernels):
    counts, rows, experts = [3, 0, 40, 1], random(44, 256), random(4, 320, 256)
    output = functional.grouped_mm(rows, experts.mT, offs=torch.tensor(counts).cumsum(0).int())
    wanted = np.einsum("ri,roi->ro", rows.numpy(), experts.numpy().repeat(counts, 0))
    np.testing.assert_allclose(output, wanted, atol=1e-4)


def test_a_layer_takes_no_memory_that_the_backward_pass_still_needs(tiny):
    model = Session(find_checkpoint(str(tiny("mistral").checkpoint), with_code=False), Options(weight_budget=1)).model

    def gradient(budget):
        rows = random(1, 5, model.width).requires_grad_()
        with ExitStack() as stack:
            Weights(model, budget).use(None, model.layers, stack)
            with with_gradients():
                return torch.autograd.grad(model.language(inputs_embeds=rows).logits.square().sum(), rows)[0]

    assert torch.equal(gradient(1 << 20), gradient(1 << 30))
