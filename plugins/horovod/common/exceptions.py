"""The errors that hvd raises, beside ValueError for a bad call and NotImplementedError."""


class HorovodInternalError(RuntimeError):
    """A collective failed. Unless it is one of the subclasses, the session is over."""


class HorovodMismatchError(HorovodInternalError):
    """The ranks' calls can't be carried out together. The job goes on."""


class HorovodMemoryError(HorovodInternalError, MemoryError):
    """A result or a buffer could not be allocated."""


class HorovodChildError(HorovodInternalError):
    """A rank's child process, such as a loader's worker, called a collective. The job goes on."""


class HorovodStateError(RuntimeError):
    """A state folder can't be used, or holds nothing that this program can resume from."""


class HorovodGuardError(RuntimeError):
    """With HVD_GUARDS=error: the replicas differ, or a parameter is no longer finite."""


class StateLostError(RuntimeError):
    """The ranks that held some of the job's state are gone. All that are left raise it."""


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job have changed. All ranks raise it at the same commit."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Never raised, since hvd is not built against a framework. Programs may still catch it."""
