"""A torch function or module as a reference. torch is optional, and CI installs it for these."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcheck import UsageError, compare, from_torch
from tests.api.test_divergence import SLIPS, scanned, weights
from tests.helpers import flat, line_of, randn, scaled, verdicts, wave

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_torch_is_not_imported_unless_asked_for():
    code = (
        "import sys, jaxcheck; jaxcheck.compare, jaxcheck.from_torch; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_port_and_its_slip(torch, dtype):
    def original(layers, x):
        for up, down in zip(layers["up"], layers["down"], strict=True):
            h = torch.nn.functional.rms_norm(x.float(), (6,), eps=1e-5).to(x.dtype) @ up
            h = torch.nn.functional.silu(h)
            h = h @ down
            x = h.add_(x)
        return x

    assert compare(scanned(), from_torch(original), *weights(dtype))
    culprit = compare(scanned("activation", 1), from_torch(original), *weights(dtype)).culprits[0]
    assert (
        culprit.line == line_of(scanned, SLIPS["activation"]) and "round 2" in culprit.explanation
    )
    assert f"test_from_torch.py:{line_of(original, 'silu')}" in culprit.explanation


def test_a_module_runs_on_a_copy_and_a_closure_is_left_alone(torch):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4, affine=False))
    w, b = (x.detach().numpy() for x in module[0].parameters())

    def port(x):
        return jax.nn.standardize(x @ w.T + b, 0)

    assert compare(port, from_torch(module), randn(6, 3))
    assert module[1].num_batches_tracked == 0
    assert compare(port, from_torch(lambda x: module(x)), randn(6, 3))
    assert module[0].weight.dtype == torch.get_default_dtype() == torch.float32
    assert module[0].weight.grad is None and not module[1].running_mean.any()


def test_gradients_are_torchs_own(torch):
    class Faulty(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(context, cotangent):
            return 1.01 * cotangent * context.saved_tensors[0].cos()

    assert "the reference is off" in flat(compare(wave, from_torch(Faulty.apply), randn(4)))
    report = compare(scaled(wave, 1.01), from_torch(torch.sin), randn(4))
    assert "f is off" in flat(report) and report.culprits[0].name == "wave"


def test_complex_numbers_integers_and_several_outputs(torch):
    z, ids = randn(4) + 1j * randn(4, seed=1), jnp.array([1, 3])
    reference = from_torch(lambda z, ids, s: {"a": s * z.gather(0, ids) ** 2, "b": z.abs().sum()})
    report = compare(
        lambda z, ids, s: {"a": s * z[ids] ** 2, "b": abs(z).sum()}, reference, z, ids, 2.0
    )
    assert verdicts(report) == dict.fromkeys(["z", "s", "output/a", "output/b"], "pass")


def test_token_ids_alone(torch):
    embedding = torch.nn.Embedding(5, 4)
    table, ids = jnp.asarray(embedding.weight.detach().numpy()), jnp.array([3, 1])
    assert compare(lambda ids: table[ids], from_torch(embedding), ids)
    assert not compare(lambda ids: table[ids - 1], from_torch(embedding), ids)
    assert np.array_equal(from_torch(embedding)(ids), table[ids])


def test_refusals(torch):
    for reference in torch.sin, lambda x: x.sin(), torch.nn.Linear(3, 3):
        with pytest.raises(UsageError, match="from_torch"):
            compare(wave, reference, randn(3))
    with pytest.raises(UsageError, match="eval"):
        compare(wave, from_torch(torch.nn.Dropout()), randn(30))
    with pytest.raises(UsageError, match="function or a module"):
        from_torch(3)
