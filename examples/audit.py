"""Hunt through optax.losses, jax.nn and jax.scipy.special, and print what is found.

Run it with no arguments for every function (some minutes), or with parts of their names.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import optax
from jax.scipy import special

import jaxcheck


def calls():
    """Each function's name, the function of its float arguments, and ordinary values for them."""
    x, y = jnp.array([0.3, -1.2, 0.8]), jnp.array([-0.4, 0.7, 1.9])
    positive, other = jnp.array([0.6, 1.7, 2.4]), jnp.array([1.3, 0.4, 3.1])
    shares, targets = jnp.array([0.2, 0.7, 0.1]), jnp.array([0.5, 0.2, 0.3])
    rows = jnp.stack([x, y, positive, -other])
    signs, label = jnp.array([1, -1, 1]), jnp.array(1)
    soft, binary, pairs = {"labels": targets}, {"labels": signs > 0}, {"labels": jnp.arange(4) // 2}
    masks = {"targets": jnp.eye(3)[None]}
    unpadded = {"logit_paddings": jnp.zeros((1, 4)), "label_paddings": jnp.zeros((1, 2))}

    # Names, the arguments that are hunted over, and those that are held fixed.
    table = {
        optax.losses: [
            ("cosine_distance cosine_similarity huber_loss l2_loss log_cosh", (x, y), {}),
            ("squared_error kl_divergence_with_log_targets", (x, y), {}),
            ("kl_divergence generalized_kl_divergence", (x, targets), {}),
            ("softmax_cross_entropy safe_softmax_cross_entropy", (x,), soft),
            ("poly_loss_cross_entropy ranking_softmax_loss", (x,), soft),
            ("sigmoid_binary_cross_entropy sigmoid_focal_loss", (x,), soft),
            ("sparsemax_loss", (x,), binary),
            ("hinge_loss perceptron_loss", (x,), {"targets": signs}),
            ("multiclass_hinge_loss multiclass_perceptron_loss", (x,), {"labels": label}),
            ("softmax_cross_entropy_with_integer_labels", (x,), {"labels": label}),
            ("multiclass_sparsemax_loss", (rows,), pairs),
            ("ntxent", (rows,), pairs),
            ("triplet_margin_loss", (x, y, shares), {}),
            ("smooth_labels", (shares, 0.1), {}),
            ("dice_loss multiclass_generalized_dice_loss", (rows[None, :3],), masks),
            ("binary_dice_loss", (x[None],), {"targets": targets[None]}),
            ("ctc_loss", (rows[None],), unpadded | {"labels": jnp.array([[1, 2]])}),
        ],
        jax.nn: [
            ("celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu", (x,), {}),
            ("log_sigmoid log_softmax logmeanexp mish relu relu6 selu sigmoid silu", (x,), {}),
            ("soft_sign softmax softplus sparse_plus sparse_sigmoid squareplus", (x,), {}),
            ("standardize tanh", (x,), {}),
            ("log1mexp", (positive,), {}),
            ("glu", (rows[:, 0],), {}),
            ("dot_product_attention", (rows[:2, None], rows[1:3, None], rows[2:, None]), {}),
        ],
        special: [
            ("dawsn erf erfc erfcx expit fresnel i0 i0e i1 i1e log_ndtr ndtr sici", (0.7,), {}),
            ("digamma entr exp1 expi factorial gamma gammaln loggamma spence", (0.7,), {}),
            ("erfinv logit ndtri", (0.7,), {}),
            ("log_softmax logsumexp softmax", (x,), {}),
            ("beta betaln boxcox boxcox1p gammainc gammaincc kl_div owens_t", (0.7, 1.6), {}),
            ("poch rel_entr xlog1py xlogy", (0.7, 1.6), {}),
            ("comb", (4.3, 1.6), {}),
            ("hyp1f1", (0.7, 1.6, 0.4), {}),
            ("hyp2f1", (0.7, 1.3, 2.6, 0.4), {}),
            ("multigammaln", (2.7,), {"d": 2}),
            ("bessel_jn", (0.7,), {"v": 1}),
            ("wofz", (0.7 + 0.4j,), {}),
        ],
    }
    for module, entries in table.items():
        for names, args, fixed in entries:
            # An older release may lack some.
            for name in filter(functools.partial(hasattr, module), names.split()):
                function = functools.partial(getattr(module, name), **fixed)
                yield f"{module.__name__}.{name}", function, args
    # JAX differentiates these only in their last argument.
    for name, first in {"betainc": (1.5, 2.5), "expn": (2,), "polygamma": (1,)}.items():
        yield (
            f"{special.__name__}.{name}",
            functools.partial(getattr(special, name), *first),
            (0.7,),
        )
    yield f"{special.__name__}.zeta", functools.partial(special.zeta, 2.5), (0.7,)


def main(wanted=()):
    print(f"JAX {jax.__version__}, optax {optax.__version__}\n")
    print("| Function | Verdict | Points that fail | The plainest |\n|---|---|---|---|")
    results = {}
    for name, function, args in calls():
        if wanted and not any(part in name for part in wanted):
            continue
        results[name] = found = jaxcheck.hunt(function, *args)
        failures = sum(not verdict.ok for verdict in found.verdicts)
        where = "" if found else ", ".join(map(shown, found.worst_args))
        verdict = "ok" if found else found.verdict
        print(f"| {name} | {verdict} | {failures} of {len(found)} | {where} |", flush=True)
    return results


def shown(array):
    array = jnp.asarray(array)
    return f"[{', '.join(map(shown, array))}]" if array.ndim else f"{array.item():.7g}"


if __name__ == "__main__":
    main(sys.argv[1:])
