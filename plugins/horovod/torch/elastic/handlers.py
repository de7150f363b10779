"""How each kind of value is saved, restored and synchronized in place."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from horovod.common.agreement import raise_together
from horovod.common.basics import rank
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.shares.parts import Holding
from horovod.common.shares.vault import Vault
from horovod.common.snapshot import retake
from horovod.torch import array_kind  # noqa: F401 (It makes tensors known to retake().)
from horovod.torch.elastic import layout
from horovod.torch.functions import broadcast_optimizer_state, broadcast_plain_state
from horovod.torch.pickling import broadcast_in_place, broadcast_value
from horovod.torch.sharded import state_dicts
from horovod.torch.sharded.optimizer import sharded_of


class StateHandler:
    """Saves, restores and synchronizes one value in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """For any value with state_dict() and load_state_dict()."""

    _saved: Any = None

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def save(self) -> None:
        self._saved = retake(self._saved, self.value.state_dict())

    def restore(self) -> None:
        # The value may keep and change what it loads, and the commit may be needed again.
        self.value.load_state_dict(copy.deepcopy(self._saved))

    def sync(self) -> None:
        state = self.value.state_dict() if rank() == 0 else None
        self.value.load_state_dict(broadcast_object(state, name="elastic.state"))


def _without(state: Any, keys: Iterable[str]) -> Any:
    """A shallow copy, which keeps the state_dict's class and its `_metadata`."""
    state = copy.copy(state)
    for key in keys:
        state.pop(key, None)
    return state


class ModelStateHandler(StateDictHandler):
    @property
    def _module(self) -> Module:
        """A program may register this handler for a type that only has a module's state_dict."""
        return self.value if isinstance(self.value, Module) else Module()

    def _describe(self) -> tuple[Any, layout.Layout]:
        state = self.value.state_dict()
        described = layout.describe(self._module, state)
        return _without(state, described.lazy), described

    def _load(self, state: Any, wanted: layout.Layout) -> None:
        self.value.load_state_dict(state, **({"strict": False} if wanted.lazy else {}))

    def save(self) -> None:
        state, described = self._describe()
        self._saved, self._layout = retake(self._saved, state), described
        self._submodules = dict(self._module.named_modules(remove_duplicate=False))

    def restore(self) -> None:
        _, mine = self._describe()
        if mine.needs_other_submodules(self._layout):
            layout.arrange_submodules(self._module, self._layout, self._submodules)
            _, mine = self._describe()
        layout.fit_tensors(self._module, mine, self._layout, exact=False)
        # Loading copies parameters and buffers, but hands a module's extra state over as it is.
        state = copy.copy(self._saved)
        state.update(copy.deepcopy(_without(self._saved, self._layout.tensors)))
        self._load(state, self._layout)

    def sync(self) -> None:
        state, mine = self._describe()
        wanted = broadcast_object(mine, name="elastic.layout")
        if wanted.lazy:
            warnings.warn(
                f"{sorted(wanted.lazy)[:10]} belong to lazy modules that have not run yet, and "
                "each rank will draw their values on its own: run the model once before training",
                stacklevel=2,
            )
        if self._sync_submodules(mine, wanted):
            state, mine = self._describe()
        if rank() != 0:
            layout.fit_tensors(self._module, mine, wanted, exact=True)
            state = self.value.state_dict()
        broadcast_in_place(((key, state[key]) for key in wanted.tensors), root_rank=0)
        # The rest is extra state, sparse tensors, and what hooks have put into the state_dict.
        rest = broadcast_value(_without(state, wanted.tensors), 0, "elastic.extra_state", {})
        if rest and rank() != 0:
            rest.update((key, state[key]) for key in wanted.tensors)
            self._load(rest, wanted)

    def _sync_submodules(self, mine: layout.Layout, wanted: layout.Layout) -> bool:
        """Returns whether this rank's submodules have changed."""
        unfit = layout.unfit_submodules(mine, wanted)
        needs = allgather_object(unfit, "elastic.submodules")
        if culprits := [number for number, paths in enumerate(needs) if "" in paths]:
            raise ValueError(
                f"rank 0's {wanted.submodules[''].kind} does not fit the model of rank "
                f"{culprits[0]}, which is of another class or has parameters that rank 0's lacks"
            )
        paths = sorted(set().union(*needs))
        if paths:
            sent = {path: self.value.get_submodule(path) for path in paths if rank() == 0}
            sent = broadcast_value(sent, 0, "elastic.submodules", {"": self.value})
        if not mine.needs_other_submodules(wanted):
            return False
        layout.arrange_submodules(self._module, wanted, {path: sent[path] for path in unfit})
        return True


def _regroup(optimizer: Any, groups: Sequence[Sequence[Tensor]]) -> None:
    """Gives the optimizer these groups of parameters. New groups get its default settings."""
    present = optimizer.param_groups
    has_names = bool(present) and "param_names" in present[0]
    names = {
        p: n
        for g in present
        if has_names
        for p, n in zip(g["params"], g["param_names"], strict=False)
    }
    kept = 0
    for group, parameters in zip(present, groups, strict=False):
        if list(map(id, group["params"])) != list(map(id, parameters)):
            break
        kept += 1
    del present[kept:]
    for index, parameters in enumerate(groups[kept:], kept):
        named = [(names.get(p, f"{index}.{i}"), p) for i, p in enumerate(parameters)]
        optimizer.add_param_group({"params": named if has_names else list(parameters)})


class OptimizerStateHandler(StateDictHandler):
    """TorchState calls the methods that end in `_groups` just before the plain ones.

    Their `parameters` are those of all the state's modules, by names that the ranks share.
    """

    _groups: Sequence[Sequence[tuple[str | None, Tensor]]] = ()
    # For a sharded optimizer. What is in shares goes there, and only the rest into `_saved`.
    vault: Vault | None = None

    def _named_groups(
        self, parameters: Mapping[str, Tensor]
    ) -> list[list[tuple[str | None, Tensor]]]:
        names = {parameter: name for name, parameter in parameters.items()}
        return [[(names.get(p), p) for p in group["params"]] for group in self.value.param_groups]

    def save_groups(self, parameters: Mapping[str, Tensor]) -> None:
        self._groups = self._named_groups(parameters)
        self._frozen = {p for p in parameters.values() if not p.requires_grad}

    def restore_groups(self, parameters: Mapping[str, Tensor]) -> None:
        present = [group["params"] for group in self.value.param_groups]
        if not self._groups or list(map(len, present)) == list(map(len, self._groups)):
            return
        groups = [[parameters.get(name or "", p) for name, p in group] for group in self._groups]
        self.value.zero_grad()
        for parameter in set().union(*present).difference(*groups) & self._frozen:
            parameter.requires_grad_(False)  # It was thawed for a group that is being dropped.
        _regroup(self.value, groups)

    def sync_groups(self, parameters: Mapping[str, Tensor]) -> None:
        mine = self._named_groups(parameters)
        names = broadcast_object(
            [[name for name, _ in group] for group in mine], name="elastic.groups"
        )
        with raise_together("elastic.groups.fit"):
            self._take_groups(names, parameters)

    def _take_groups(self, names: list[list[str | None]], parameters: Mapping[str, Tensor]) -> None:
        mine = self._named_groups(parameters)
        wanted = [name for group in names for name in group]
        if not parameters.keys() >= set(wanted) - {None}:
            return  # The modules name their parameters differently, so sync() matches by position.
        # Parameters outside the state's modules have no names, and keep their order.
        unnamed = [p for group in mine for name, p in group if not name]
        if wanted.count(None) < len(unnamed):  # Drop those of submodules that have been replaced.
            had_names = {p for group in self._groups for name, p in group if name}
            unnamed = [p for p in unnamed if p not in had_names]
        if None in wanted and wanted.count(None) != len(unnamed):
            raise ValueError(
                f"the optimizer has {len(unnamed)} parameters outside the state's modules, and "
                f"rank 0's has {wanted.count(None)}: put them in a module of the state"
            )
        others = iter(unnamed)
        _regroup(self.value, [[parameters[n] if n else next(others) for n in g] for g in names])

    def _holding(self) -> Holding | None:
        sharded = sharded_of(self.value)
        return sharded.shares.holding() if sharded and not sharded.shares.is_whole else None

    def save(self) -> None:
        if not (sharded := sharded_of(self.value)):
            vars(self).pop("vault", None)
            super().save()
            return
        with contextlib.nullcontext() if sharded.shares.is_whole else sharded.shares.showing():
            super().save()
        self.vault, self._names = self.vault or Vault(self._holding), sharded.names()
        self.vault.save()

    def whole_commit(self) -> Callable[[], Any] | None:
        """If the last commit is in shares, what makes a plain state_dict of it on a leader."""
        if not self.vault or not (assemble := self.vault.assembler()):
            return None
        rest, names = self._saved, self._names
        return lambda: state_dicts.completed(rest, names, assemble())

    def restore(self) -> None:
        super().restore()
        if (sharded := sharded_of(self.value)) and self.vault and (saved := self.vault.saved()):
            sharded.shares.restore(saved)
        self.value.zero_grad()  # After a failure the gradients are undefined.

    def sync(self) -> None:
        if (sharded := sharded_of(self.value)) and self.vault:
            with sharded.shares.showing():
                broadcast_plain_state(self.value, root_rank=0)
            sharded.take_state_from(0, self.vault.holdings)
        else:
            broadcast_optimizer_state(self.value, root_rank=0)


class SamplerStateHandler(StateDictHandler):
    def sync(self) -> None:
        # The ranks divide one shuffled order, so they also need one seed.
        order = {k: v for k, v in vars(self.value).items() if k in ("seed", "shuffle")}
        vars(self.value).update(broadcast_object(order, name="elastic.sampler"))
        super().sync()
