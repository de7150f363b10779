"""The part of a KerasState that commits a sharded optimizer's slots, and deals them again."""

from collections.abc import Callable, Mapping
from typing import Any

from horovod._keras.sharded.shares import Shares, whole_slots
from horovod.common.array_kinds import describe_arrays
from horovod.common.durable.writing import Contents
from horovod.common.exceptions import HorovodStateError
from horovod.common.shares.parts import Holding
from horovod.common.shares.vault import Vault


class CommittedShares:
    def __init__(self, shares: Shares, variables: Callable[[], Mapping[str, Any]]) -> None:
        """`variables` gives all of the optimizer's by key, and brings their values up to date."""
        self.shares, self._variables = shares, variables
        indices = {id(slot.variable): index for index, slot in shares.slots.items()}
        self.keys = {key: indices[id(it)] for key, it in variables().items() if id(it) in indices}
        self._fetched: Holding | None = None
        self._is_staging_fetched = False
        self.vault = Vault(self._holding)
        self.vault.save()

    def after_rebuild(self, rebuilt: "CommittedShares") -> "CommittedShares":
        """Keeps the commits if only settings have changed: they may hold a share's last copy."""
        if (self.keys, self.shares.outline()) != (rebuilt.keys, rebuilt.shares.outline()):
            return rebuilt
        self.shares, self._variables = rebuilt.shares, rebuilt._variables
        return self

    def _holding(self) -> Holding:
        self._variables()
        return (
            self._fetched if self._fetched and self._is_staging_fetched else self.shares.holding()
        )

    def restore(self) -> None:
        if saved := self.vault.saved():
            self.shares.take(saved)

    def fetch(self, stage: Callable[[], None]) -> None:
        """A collective: gets a share of rank 0's state and a second copy, and changes no slot."""
        self._fetched = self.shares.fetch(0, self.vault.holdings)
        self._is_staging_fetched = True
        try:
            stage()
        finally:
            self._is_staging_fetched = False

    def take_fetched(self) -> None:
        fetched, self._fetched = self._fetched, None
        assert fetched
        self.shares.take(fetched)
        self.shares.forget_whole()
        self.vault.save()

    def contents(self, common: Mapping[str, Any]) -> Contents:
        """Joins the slots to the optimizer's `common` arrays, as a plain optimizer's commit has."""
        assemble, slots, keys = self.vault.assembler(), self.shares.slots, self.keys
        assert assemble

        def whole() -> dict[str, Any]:
            arrays = whole_slots(assemble(), slots)
            return {**common, **{key: arrays[index] for key, index in keys.items()}}

        outline = describe_arrays({"optimizer": {k: slots[i].blank() for k, i in keys.items()}})
        return Contents({}, dict, outline, later=(("optimizer", whole),))

    def resume(self, arrays: dict[str, Any], load: Callable[[dict[str, Any]], None]) -> None:
        """`load` gets the arrays that are no slots."""
        for key, index in self.keys.items():
            slot, array = self.shares.slots[index], arrays.get(key)
            if array is None or (array.shape, array.dtype) != (slot.shape, slot.dtype):
                raise HorovodStateError(
                    f"this program can't resume from the commit, which has no {key} that is "
                    f"{slot.dtype} {slot.shape}"
                )
        load({key: array for key, array in arrays.items() if key not in self.keys})
        self.shares.load({index: arrays[key] for key, index in self.keys.items()})
        self.vault.save()
