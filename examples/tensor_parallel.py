"""Find the `psum` that a tensor-parallel rule leaves out, on four simulated devices.

Each device holds a quarter of the weights and gathers the rest. Every device then has a gradient
for all the weights, so the rule must sum over the devices before each takes its own quarter.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxcheck

DEVICES = 4


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def gather_weights(shard, faulty):
    return lax.all_gather(shard, "model", tiled=True)


def gather_weights_bwd(faulty, _, cotangent):
    total = cotangent if faulty else lax.psum(cotangent, "model")
    rows = len(cotangent) // DEVICES
    return (lax.dynamic_slice_in_dim(total, rows * lax.axis_index("model"), rows),)


gather_weights.defvjp(
    lambda shard, faulty: (gather_weights(shard, faulty), None), gather_weights_bwd
)


def loss(weights, inputs, faulty):
    def on_device(shard, rows):
        return lax.pmean(jnp.mean(jnp.tanh(rows @ gather_weights(shard, faulty)) ** 2), "model")

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:DEVICES]), ("model",))
    return jax.shard_map(on_device, mesh=mesh, in_specs=P("model"), out_specs=P())(weights, inputs)


def main():
    weights, inputs = np.random.default_rng(0).standard_normal((2, 8, 8), dtype=np.float32)
    reports = []
    for faulty in (False, True):
        reports.append(
            jaxcheck.check(loss, weights, inputs, kwargs={"faulty": faulty}, device="cpu")
        )
        print(reports[-1], end="\n\n")
    return reports


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    main()
