"""What the ranks tell each other in every round, besides the gradients."""

import enum
from array import array
from collections.abc import Iterable, Sequence

from horovod.torch import fingerprints
from horovod.torch.buckets import Bucket, Layout, Slot


class Flag(enum.IntEnum):
    # Where a rank is when it sends its notes.
    AFTER_PASS = 0
    AT_FENCE = 1
    IN_SYNCHRONIZE = 2
    IN_STEP = 3
    # The rank's program has left the reduced gradients as they were.
    UNCHANGED = 4
    # The rank asks for the views of channels_last.py.
    CHANNELS_LAST = 5
    # For a sharded optimizer: the rank is past a fence, and about to compute on all ranks' rows.
    ON_SHARES = 6
    # The rank's program holds the gradients' memory, so it needs all their rows.
    WANTS_WHOLE = 7


class Notes:
    """One array, reduced with Max. Zero means "no" throughout, which suits a rank inside join().

    It holds the flags; for each bucket, whether the rank sends it; for each gradient, whether the
    rank has one and how many sparse dimensions that has; and a fingerprint of the gradients.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buckets_at = len(Flag)
        self._slots_at = self._buckets_at + len(layout.buckets)
        self._fingerprint_at = self._slots_at + len(layout.slots)
        fields = len(layout.slots) + fingerprints.SIGN_FIELDS * len(layout.buckets)
        self.values = array("d", [0]) * (self._fingerprint_at + 2 * fields)

    def write(
        self,
        flags: Iterable[Flag],
        buckets: set[Bucket],
        sparse_dims: dict[Slot, int],
        fingerprint: Sequence[float] | None,
    ) -> None:
        """`sparse_dims` has 0 for a dense gradient."""
        values = self.values
        for flag in flags:
            values[flag] = 1
        for index, bucket in enumerate(self._layout.buckets, self._buckets_at):
            values[index] = bucket in buckets
        if sparse_dims:
            for index, slot in enumerate(self._layout.slots, self._slots_at):
                values[index] = 1 + sparse_dims.get(slot, -1)
        if fingerprint is not None:
            values[self._fingerprint_at :] = fingerprints.encode(fingerprint)

    def any_rank(self, *flags: Flag) -> bool:
        return any(self.values[flag] for flag in flags)

    def buckets(self) -> Iterable[Bucket]:
        sent = self.values[self._buckets_at : self._slots_at]
        return [
            bucket for bucket, is_sent in zip(self._layout.buckets, sent, strict=True) if is_sent
        ]

    def sparse_dims(self) -> dict[Slot, int]:
        codes = self.values[self._slots_at : self._fingerprint_at]
        if not any(codes):
            return {}
        pairs = zip(self._layout.slots, codes, strict=True)
        return {slot: int(code) - 1 for slot, code in pairs if code}

    def fingerprints(self) -> Sequence[float] | None:
        """The Max of the encoded fingerprints, if any rank sent one."""
        return self.values[self._fingerprint_at :] if self.values[self._fingerprint_at] else None
