"""Runs one member's part of an update. See placing.py for the terms."""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from horovod.common.process_sets import ProcessSet
from horovod.common.shares.dealing import Deal
from horovod.jax.sharding import moving
from horovod.jax.sharding.placing import COMBINERS, Placement, Scalar, Task, Way
from horovod.jax.sharding.plan import Plan, take_rows
from horovod.jax.sharding.program import Program


class Run:
    def __init__(
        self, program: Program, placement: Placement, plan: Plan, process_set: ProcessSet
    ) -> None:
        self._program, self._placement = program, placement
        self._plan, self._process_set = plan, process_set
        self._common: dict[int, Any] = dict(program.constants)
        # Rows of a cut parameter keep the shape of its deal, whatever the program reshapes.
        self._own: dict[int, Any] = {}

    def give(self, value: int, array: Any) -> None:
        """An input. If it has a home, only this member's rows of `array` count."""
        if (home := self._placement.homes.get(value)) is None:
            self._common[value] = array
        elif self._plan.rows(home) is not None:
            self._own[value] = self._cut(array, home)

    def give_part(self, value: int, part: Any) -> None:
        self._own[value] = part

    def compute(self) -> None:
        placement = self._placement
        for stage in sorted({*placement.tasks, *placement.scalars}):
            for task in placement.tasks[stage]:
                self._perform(task)
            if scalars := placement.scalars[stage]:
                self._exchange(scalars, f"scalars.{stage}")

    def part(self, value: int, home: int) -> Any:
        """This member's rows of a result, or None."""
        if self._plan.rows(home) is None:
            return None
        if self._placement.homes.get(value) == home:
            return self._own[value]
        return self._cut(self._common[value], home)

    def gather(self, values: Sequence[int], spares: Mapping[int, Any]) -> list[Any]:
        """A collective: the whole of these results. `spares` are arrays of no further use."""
        plan, program, spares = self._plan, self._program, dict(spares)
        dealt, deals, arrays = (
            [it for it in dict.fromkeys(values) if it not in self._common],
            [],
            [],
        )
        for value in dealt:
            home, dtype = self._placement.homes[value], program.types[value].dtype
            deals.append(deal := plan.deal_of(home, program.shape(value)))
            part = self._own.get(value)
            arrays.append(moving.widen(part, deal, plan.member, dtype, spares.pop(home, None)))
        arrays = moving.gather(arrays, deals, "updates", self._process_set, plan.checksum)
        for value, array in zip(dealt, arrays, strict=True):
            self._common[value] = array.reshape(program.shape(value))
        return [jnp.asarray(self._common[it]) for it in values]

    def _cut(self, array: Any, home: int) -> Any:
        rows = self._plan.rows(home)
        if rows is None or not self._plan.is_cut(home):
            return array
        return take_rows(jnp.reshape(array, self._plan.deals[home].shape), rows)

    def _perform(self, task: Task) -> None:
        operation, home, way = task
        if home is not None and self._plan.rows(home) is None:
            return
        operands = [self._operand(it, task) for it in operation.inputs]
        if way is Way.RESHAPE:
            results = operands
        elif way is not Way.REDUCTION:
            results = operation.run(operands)
        elif operation.primitive is jax.lax.dot_general_p:
            results = operation.run([it.ravel() for it in operands])
        else:
            results = operation.run(operands, axes=tuple(range(operands[0].ndim)))
        values = self._common if home is None else self._own
        values.update(zip(operation.outputs, results, strict=True))

    def _operand(self, value: int, task: Task) -> Any:
        if task.home is not None and self._placement.homes.get(value) == task.home:
            return self._own[value]
        array, shape = self._common[value], self._program.shape(value)
        if task.home is None or task.way is Way.AS_TRACED or not shape:
            return array
        if task.way is Way.POINTWISE:
            array = jnp.broadcast_to(array, self._program.shape(task.operation.outputs[0]))
        return self._cut(array, task.home)

    def _exchange(self, scalars: Mapping[int, Scalar], name: str) -> None:
        """Every member combines the owners' numbers in one order, and so gets the same bits."""
        plan, types = self._plan, self._program.types
        entries = collections.defaultdict(list)
        for value, scalar in scalars.items():
            for member, _ in plan.deals[scalar.home].owners:
                entries[types[value].dtype].append((member, value))
        vectors, deals = [], []
        for dtype, pairs in entries.items():
            pairs.sort()
            runs = itertools.groupby(range(len(pairs)), [it for it, _ in pairs].__getitem__)
            places = ((member, list(run)) for member, run in runs)
            deal = Deal((len(pairs),), tuple((it, range(p[0], p[-1] + 1)) for it, p in places))
            own = [jnp.ravel(self._own[it]) for member, it in pairs if member == plan.member]
            vectors.append(moving.widen(own and jnp.concatenate(own), deal, plan.member, dtype))
            deals.append(deal)
        vectors = moving.gather(vectors, deals, name, self._process_set, plan.checksum)
        numbers = collections.defaultdict(list)
        for vector, pairs in zip(vectors, entries.values(), strict=True):
            for place, (_, value) in enumerate(pairs):
                numbers[value].append(jax.lax.index_in_dim(vector, place))
        for value, (_, reduction) in scalars.items():
            found = numbers[value]
            total = functools.reduce(COMBINERS[reduction], found) if reduction else found[0]
            self._common[value] = total.reshape(types[value].shape)
