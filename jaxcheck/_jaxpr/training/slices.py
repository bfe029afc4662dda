"""Cutting out of a step the part that computes its loss, or the gradient that it hands on."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.interpreters import partial_eval

from jaxcheck._errors import UsageError
from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.replay import DeepReplay, Replay, is_logging
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.training import roles


class Slice(NamedTuple):
    """A jaxpr, and the positions of the inputs that it needs.

    Those count the constants of the jaxpr that it was cut from, and then its arguments.
    """

    jaxpr: Jaxpr
    positions: list[int]

    def __call__(self, inputs: Mapping[int, Value] | Sequence[Value]) -> list[Value]:
        return Replay().run(self.jaxpr, [inputs[n] for n in self.positions])


def sliced(jaxpr: Jaxpr, outputs: Sequence[int]) -> Slice:
    """What these outputs need, which it gives in the order that they have in the jaxpr."""
    body = structure.opened(jaxpr)
    is_used = [n in outputs for n in range(len(body.outvars))]
    part, constants, inputs = partial_eval.dce_jaxpr_consts(body, is_used)
    return Slice(part, [n for n, is_needed in enumerate([*constants, *inputs]) if is_needed])


def opened(step: Jaxpr, exposed: Mapping[Any, Any] | None = None) -> Jaxpr:
    """The step without logging or donation, and with no call or branch around its optimiser.

    Args:
        exposed: Variables of an opened step, to be given after its outputs. For one inside a
            `shard_map`, the spec and the shape with which it leaves that.
    """

    def run(*inputs: Value) -> list[Value]:
        replay = _Opening(exposed or {})
        return [*replay.run(step, inputs), *(replay.found[var] for var in exposed or ())]

    if exposed and not any(exposed.values()):  # Tracing a large step again takes seconds.
        body = structure.opened(step)
        more = body.replace(outvars=[*body.outvars, *exposed])
        return more if body is step else step.replace(jaxpr=more)
    return jax.make_jaxpr(run)(*(var.aval for var in structure.opened(step).invars))


class _Opening(Replay):
    def __init__(self, exposed: Mapping[Any, Any]) -> None:
        self._exposed, self.found = exposed, dict[Any, Value]()

    @contextlib.contextmanager
    def context(self, eqn: Equation) -> Iterator[None]:
        """With the name stack, which tells a backward pass from a forward one."""
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with super().context(eqn), source_info_util.set_name_stack(names):
            yield

    def values(self, jaxpr: Jaxpr, args: Sequence[Value]) -> dict[Any, Value]:
        values = super().values(jaxpr, args)
        self.found |= {var: values[var] for var in self._exposed if var in values}
        return values

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        name, bodies = eqn.primitive.name, structure.bodies(eqn)
        if is_logging(eqn):
            return []
        is_outside = bodies and not (roles.is_optimiser(eqn) or roles.is_library_call(eqn))
        holders = list(filter(roles.holds_optimiser, bodies)) if is_outside else []
        inner = [x for body in bodies for x in structure.walk(body)]
        logs = any(map(is_logging, inner))
        donates = any(any(x.params.get("donated_invars", ())) for x in (eqn, *inner))
        if not (holders or logs or donates):
            return structure.bind(eqn, inputs)
        if name == "shard_map":
            return self._shard_map(eqn, inputs)
        if (call := structure.as_call(eqn)) and structure.is_plain_call(eqn):
            if holders or name == "jit":
                return self.run(call.jaxpr, call.select(inputs))
        elif name == "cond" and len(holders) == 1:  # As if the step were not skipped.
            return self.run(holders[0], inputs[1:])
        elif holders:
            how = "in several branches" if name == "cond" else "in a loop"
            raise UsageError(
                f"The step runs an optimiser {how}, at {source.user_place(eqn)}. "
                "Pass check_step the function that makes one update."
            )
        # In a loop or a branch, donation has no effect.
        return DeepReplay().equation(eqn, inputs) if logs else structure.bind(eqn, inputs)

    def _shard_map(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        jaxpr, params = eqn.params["jaxpr"], eqn.params
        inside = {var for inner in structure.opened(jaxpr).eqns for var in inner.outvars}
        own = [var for var in self._exposed if var in inside]

        def body(*args: Value) -> tuple[list[Value], list[Value]]:
            outputs = self.run(jaxpr, args)
            return outputs, [self.found[var].reshape(self._exposed[var][1]) for var in own]

        outputs, exposed = jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=(list(params["out_specs"]), [self._exposed[var][0] for var in own]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*inputs)
        self.found |= dict(zip(own, exposed, strict=True))
        return list(outputs)
