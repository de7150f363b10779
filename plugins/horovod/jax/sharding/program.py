"""A traced function as one flat list of operations on numbered values."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

_CALLS = {
    *("jit", "pjit", "closed_call", "core_call", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"),
}


class Operation(NamedTuple):
    primitive: Any
    params: dict[str, Any]
    inputs: list[int]
    outputs: list[int]
    has_effects: bool = False
    context: Any = None  # JAX's settings where it was traced. Some choose other random numbers.

    def run(self, operands: Sequence[Any], **changes: Any) -> list[Any]:
        with self.context.manager if self.context else contextlib.nullcontext():
            results = self.primitive.bind(*operands, **(self.params | changes))
        return list(results) if self.primitive.multiple_results else [results]


def _bodies(equation: Any) -> list[Any]:
    values = (it if isinstance(it, tuple) else (it,) for it in equation.params.values())
    return [it for each in values for it in each if hasattr(it, "eqns")]


def _may_never_end(equation: Any) -> bool:
    inner = (it for body in _bodies(equation) for it in body.eqns)
    return equation.primitive is jax.lax.while_p or any(map(_may_never_end, inner))


def _may_run_all_branches(equation: Any) -> bool:
    """The branches of lax.platform_dependent() may not compile for another platform."""
    if equation.primitive is not jax.lax.cond_p or equation.params.get("branches_platforms"):
        return False
    return not equation.effects and not _may_never_end(equation)


class Program:
    def __init__(self, function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> None:
        """`function` takes and returns arrays. Whatever it closes over becomes a constant."""
        traced = jax.make_jaxpr(function)(*arguments)
        self.types: list[Any] = []
        self.constants: dict[int, Any] = {}
        self._operations: list[Operation] = []
        self.inputs = [*map(self._new_value, traced.in_avals)]
        self.outputs = self._inline(traced, self.inputs)

    def shape(self, value: int) -> tuple[int, ...]:
        return tuple(self.types[value].shape)

    def size(self, value: int) -> int:
        return math.prod(self.shape(value))

    def needed_for(self, outputs: Sequence[int]) -> tuple[list[Operation], set[int]]:
        """The operations, in order, and the values."""
        operations, values = [], set(outputs)
        for operation in reversed(self._operations):
            if operation.has_effects or not values.isdisjoint(operation.outputs):
                operations.append(operation)
                values.update(operation.inputs)
        return operations[::-1], values

    def _new_value(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _new_constant(self, aval: Any, constant: Any) -> int:
        value = self._new_value(aval)
        self.constants[value] = constant
        return value

    def _inline(self, body: Any, inputs: list[int]) -> list[int]:
        values = dict(zip((jaxpr := getattr(body, "jaxpr", body)).invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True):
            values[variable] = self._new_constant(variable.aval, constant)

        def read(atom: Any) -> int:
            is_literal = isinstance(atom, Literal)
            return self._new_constant(atom.aval, atom.val) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            outputs = self._add(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _add(self, equation: Any, inputs: list[int]) -> list[int]:
        primitive, has_effects = equation.primitive, bool(equation.effects)
        if primitive.name in _CALLS:
            return self._inline(_bodies(equation)[0], inputs)
        outputs = [self._new_value(it.aval) for it in equation.outvars]
        if not _may_run_all_branches(equation):
            self._operations.append(
                Operation(primitive, equation.params, inputs, outputs, has_effects, equation.ctx)
            )
            return outputs
        # A cond has the whole model as its operands. Like vmap, run all branches and select.
        index, *operands = inputs
        branches = [self._inline(it, operands) for it in equation.params["branches"]]
        for output, *cases in zip(outputs, *branches, strict=True):
            self._operations.append(Operation(jax.lax.select_n_p, {}, [index, *cases], [output]))
        return outputs
