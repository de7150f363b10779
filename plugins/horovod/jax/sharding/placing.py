"""Decides who computes which operation of an update. This is the same for any number of members.

A value's *home* is the parameter whose owners have it. If that parameter is cut, each owner has its
own rows of the value. Otherwise one member has all of it. A value without a home is *common*: every
member has it. Only scalars pass from a home to the other members, all those of a stage at once.
"""

import collections
import enum
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax

from horovod.common.util import and_more
from horovod.jax.sharding.program import Operation, Program

# An operation that is missing here is still computed rightly, but its parameter is not cut.
_POINTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log"),
    *("log1p", "logistic", "tanh", "sin", "cos", "tan", "atan", "atan2", "erf", "erf_inv"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "is_finite", "select_n"),
    *("floor", "ceil", "round", "nextafter", "reduce_precision", "convert_element_type"),
    *("real", "imag", "conj", "complex", "copy", "stop_gradient"),
}
_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim"}
# How the owners' results of a reduction to one number are combined.
COMBINERS = {
    "reduce_sum": jax.lax.add,
    "reduce_prod": jax.lax.mul,
    "reduce_max": jax.lax.max,
    "reduce_min": jax.lax.min,
    "reduce_and": jax.lax.bitwise_and,
    "reduce_or": jax.lax.bitwise_or,
    "dot_general": jax.lax.add,
}


class Way(enum.Enum):
    AS_TRACED = enum.auto()
    POINTWISE = enum.auto()
    RESHAPE = enum.auto()  # Rows are a run of elements in row-major order, so they stay the same.
    REDUCTION = enum.auto()


class Task(NamedTuple):
    operation: Operation
    home: int | None
    way: Way


class Scalar(NamedTuple):
    """One that becomes common."""

    home: int
    reduction: str | None  # If the home is cut: the key in COMBINERS.


def _keeps_order(operation: Operation) -> bool:
    """A reshape or a broadcast may also permute its operand's axes."""
    axes = operation.params.get("broadcast_dimensions") or operation.params.get("dimensions") or ()
    return operation.primitive.name == "squeeze" or list(axes) == sorted(axes)


class Placement:
    """`tasks` and `scalars` are by stage. A stage's scalars are sent after its tasks."""

    def __init__(
        self,
        program: Program,
        names: Sequence[str],
        homes: Mapping[int, int],
        whole: Collection[int],
    ) -> None:
        """`homes` are those of the inputs. The `whole` parameters are not cut."""
        self._program, self._names, self.homes = program, names, dict(homes)
        # If this has grown in the end, the tasks are of no use: place the program again.
        self.whole = set(whole)
        self.tasks: dict[int, list[Task]] = collections.defaultdict(list)
        self.scalars: dict[int, dict[int, Scalar]] = collections.defaultdict(dict)
        self._stages: collections.Counter[int] = collections.Counter()
        self._stage_of_effects = 0
        operations, self.needed = program.needed_for(program.outputs)
        for operation in operations:
            self._place(operation)

    def _place(self, operation: Operation) -> None:
        home, stages = self._home_of(operation), self._stages
        fetched = [it for it in operation.inputs if self.homes.get(it, home) != home]
        for value in fetched:
            self.scalars[stages[value]][value] = Scalar(self.homes[value], None)
        stage = max((stages[it] + (it in fetched) for it in operation.inputs), default=0)
        if operation.has_effects:
            stage = self._stage_of_effects = max(stage, self._stage_of_effects)
        way = Way.AS_TRACED if home is None or home in self.whole else self._way_on_rows(operation)
        self.tasks[stage].append(Task(operation, home, way))
        for value in operation.outputs:
            stages[value] = stage + (way is Way.REDUCTION)
            if home is not None and way is Way.REDUCTION:
                self.scalars[stage][value] = Scalar(home, operation.primitive.name)
            elif home is not None:
                self.homes[value] = home
        if home is not None and way is Way.AS_TRACED:
            self.whole.add(home)

    def _home_of(self, operation: Operation) -> int | None:
        size, stages = self._program.size, self._stages
        dealt = [it for it in operation.inputs if it in self.homes]
        of_arrays = {self.homes[it] for it in dealt if size(it) != 1}
        if len(of_arrays) > 1 or (of_arrays and operation.has_effects):
            names = and_more(sorted(self._names[it] for it in of_arrays), 3)
            raise NotImplementedError(
                f"this optimizer can't be sharded: its `{operation.primitive.name}` needs the "
                f"arrays of {names} in one place, and only scalars pass between the ranks"
            )
        if of_arrays:
            return of_arrays.pop()
        homes = {self.homes[it] for it in dealt}
        if len(homes) != 1 or operation.has_effects or {*map(size, operation.outputs)} != {1}:
            return None
        dtypes = (self._program.types[it].dtype for it in operation.outputs)
        if any(jax.dtypes.issubdtype(it, jax.dtypes.prng_key) for it in dtypes):
            return None  # No collective carries a key, so all members derive it.
        # Otherwise a sum over all parameters would go from owner to owner, a stage for each.
        is_latest = max(stages[it] for it in dealt) == max(stages[it] for it in operation.inputs)
        return homes.pop() if is_latest else None

    def _way_on_rows(self, operation: Operation) -> Way:
        name, program = operation.primitive.name, self._program
        results = {*map(program.size, operation.outputs)}
        sizes = {program.size(it) for it in operation.inputs if it in self.homes} - {1}
        if name in _POINTWISE and results == sizes:
            return Way.POINTWISE
        if name in _RESHAPES and results == sizes and _keeps_order(operation):
            return Way.RESHAPE
        are_vectors = all(len(program.shape(it)) == 1 for it in operation.inputs)
        if name in COMBINERS and results == {1} and (are_vectors or name != "dot_general"):
            return Way.REDUCTION
        return Way.AS_TRACED
