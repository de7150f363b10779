"""libhvd for Python. plugins/native holds the source."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, NoReturn

class Op:
    """A submitted collective. Its tensors stay alive until it finishes, even if this is dropped."""

    def wait(self) -> None:
        """Blocks without the GIL, raises a failure, and orders the current CUDA stream."""

    def wait_for(self, seconds: float, /) -> bool:
        """Like wait(), but returns False if the operation has not finished in that time."""

    def abandon(self, reason: str, /) -> bool:
        """See hvd_op_abandon(). Returns False if the operation has finished by itself."""

    def missing_ranks(self) -> str:
        """See hvd_op_missing_ranks()."""

    def poll(self) -> bool: ...
    def output(self, index: int, /) -> Any:
        """A DLPack capsule for a result that libhvd allocated. It may outlive this object."""

    def bools_as_bytes(self, index: int, /) -> Any:
        """Like output(), as uint8. None unless the output holds bools."""

    def output_layout(self, index: int, /) -> tuple[int, tuple[int, ...], int, int]:
        """The address, shape, dtype and device of that result, valid while this Op lives."""

    def received_splits(self) -> tuple[int, ...]: ...
    def value(self) -> int: ...

class Session:
    def submit(
        self,
        kind: int,
        inputs: Any,
        outputs: Any,
        name: str | None,
        process_set_id: int | None,
        reduce_op: int = 0,
        prescale: float = 1.0,
        postscale: float = 1.0,
        root_rank: int = 0,
        values: Iterable[int] | None = None,
        join_device: int = -1,
        /,
    ) -> Op:
        """Starts a collective: see hvd_request in hvd.h.

        `inputs` is None, a tensor, or a list of tensors for a group. `outputs` is the same object
        to work in place, None to let libhvd allocate, or of the same form. A tensor is a DLPack
        capsule, an object with a DLPack exchange table, or whatever tensors.describe() knows.
        """

    run = submit
    """Like submit() followed by wait(), but faster."""

    begin = submit
    """Like submit(), for a caller that waits for the operation at once."""

    def as_rows(self, tensor: Any, rows: int = 0, /) -> Any:
        """A capsule for the tensor as a matrix of so many rows, or with 0 as a vector.

        It serves only for submitting, and costs a fraction of a framework's view. None unless
        `tensor` is a contiguous one on the CPU that divides into those rows.
        """

    def wait_all(self, ops: Iterable[Op], /) -> None:
        """Waits until all have finished, then raises the first one's failure."""

    def send(self, tensor: Any, peer: int, tag: int, name: bytes, process_set_id: int, /) -> Op:
        """Starts a send: see hvd_message in hvd.h."""

    def receive(self, tensor: Any, peer: int, tag: int, name: bytes, process_set_id: int, /) -> Op:
        """Starts a receive, with `peer` -1 from any rank. Op.value() is then the sender."""

    def shutdown(self) -> None: ...
    def check(self) -> None:
        """Raises if the session has failed. If it returns, all results so far are valid."""

    def start_timeline(self, path: bytes, mark_cycles: bool, /) -> None: ...
    def stop_timeline(self) -> None: ...
    def topology(self) -> tuple[int, ...]: ...
    def reported_end(self) -> bool:
        """Whether a call, from Python or from a native kernel, has failed for the session's end."""
    def host_updates(self) -> int: ...
    def address(self) -> int:
        """The hvd_session*, for native kernels. It is valid while this object lives."""

    def scan_inputs(self, bytes_per_tensor: int, /) -> None:
        """See hvd_scan_inputs() in guards.h."""

    def vitals(self) -> tuple[int, float, float, list[tuple[int, int]]]:
        """The fields of hvd_vitals, then the address and elements of each new hvd_sighting."""

    def report_findings(
        self, differences: int, non_finite: int, straggler: float, link: float, latest: bytes, /
    ) -> None:
        """See hvd_findings."""

def init(hooks: ModuleType, ranks: Iterable[int], /) -> Session: ...
def forward_sigterm(supervisor: int, /) -> None:
    """Passes SIGTERM on to the supervisor, unless the supervisor sent it. See sigterm.h."""

def announce_sigterm(pipe: int, /) -> None:
    """Has SIGTERM write to the pipe, and no longer end the process. See sigterm.h."""

def die_of_sigterm() -> NoReturn: ...
def survey(address: int, size: int, dtype: int, /) -> tuple[int, bool]:
    """A checksum of so many bytes, and whether they are all finite. See hvd_survey()."""

def version() -> str: ...
def cuda_built() -> bool: ...
def nccl_version() -> int: ...
