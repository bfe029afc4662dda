"""distilgpt2 in JAX beside the torch model of `transformers`: `python -m benchmarks.port`."""

import functools
import linecache
import time

import jax
import jax.numpy as jnp
import torch
import transformers

import jaxcheck
from benchmarks import gpt2
from benchmarks.measure import machine, peak_bytes


def norm_with_a_slip(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / (jnp.sqrt((centred**2).mean(-1, keepdims=True)) + 1e-3) * gain + bias


def show(title, run, verdict, line=""):
    start = time.perf_counter()
    report = run()
    print(f"{title}: {time.perf_counter() - start:.0f} s, {peak_bytes() / 1e9:.1f} GB so far")
    print(f"{report}\n", flush=True)
    assert report.verdict == verdict
    assert not line or line in linecache.getline(report.culprits[0].file, report.culprits[0].line)


def main():
    print(f"{machine()}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    weights, ids = gpt2.load()
    ids, model = ids[:-1], transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    model.eval()

    def ours(ids, **changes):
        return gpt2.logits(weights, ids, **changes)

    def ours_with_weights(given, ids):
        return gpt2.logits(weights | given, ids)

    def with_weights(given, ids):
        named = {f"transformer.{name}": array for name, array in given.items()}
        return torch.func.functional_call(model, named, (ids[None],)).logits[0]

    exact_gelu = functools.partial(
        ours, activation=functools.partial(jax.nn.gelu, approximate=False)
    )
    slipped = functools.partial(ours, norms={"h.1.ln_1": norm_with_a_slip})
    theirs = jaxcheck.from_torch(lambda ids: model(ids[None]).logits[0])
    compare = jaxcheck.compare
    show("Values", lambda: compare(ours, theirs, ids), "pass")
    show("Another GELU", lambda: compare(exact_gelu, theirs, ids), "wrong", "activation(")
    # torch's layer norm is one operation, so this slip can only be placed within ours.
    show("Another epsilon", lambda: compare(slipped, theirs, ids), "wrong", "centred =")
    leaks = functools.partial(jaxcheck.check_leaks, allowed="causal")
    show("Causality", lambda: leaks(ours, ids), "pass")
    show("A mask off by one", lambda: leaks(functools.partial(ours, reach=1), ids), "leaks")
    # The first block's gradients pass through all the others. The whole model's need over 14 GB.
    block = {name: array for name, array in weights.items() if name.startswith("h.0.")}
    theirs = jaxcheck.from_torch(with_weights)
    show("Gradients", lambda: compare(ours_with_weights, theirs, block, ids), "pass")


if __name__ == "__main__":
    main()
