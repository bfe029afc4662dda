"""Track a NaN in a gradient to its line, and check the remedy."""

import jax.numpy as jnp
import numpy as np
import optax

import jaxcheck


def spring_energy(positions):
    offsets = positions[:, None] - positions[None]
    lengths = jnp.linalg.norm(offsets, axis=-1)  # Each point is at distance 0 from itself.
    return jnp.sum(jnp.triu((lengths - 1) ** 2, 1))


def safe_spring_energy(positions):
    offsets = positions[:, None] - positions[None]
    lengths = optax.safe_norm(offsets, 0.0, axis=-1)
    return jnp.sum(jnp.triu((lengths - 1) ** 2, 1))


def main():
    positions = np.random.default_rng(0).standard_normal((4, 2), dtype=np.float32)
    reports = [jaxcheck.check(f, positions) for f in (spring_energy, safe_spring_energy)]
    print(*reports, sep="\n\n")
    return reports


if __name__ == "__main__":
    main()
