"""Fits other libraries to a job of hvdrun's, in programs that may never import horovod."""

import functools
import importlib
import os
import sys
from typing import Any


def after_import(module: str) -> None:
    if module != "torch":
        _warn_of_mpi()
    elif sys.modules["torch"].distributed.is_available():
        confine_hvdruns_store()
        if puts_torch_on_hvd():
            importlib.import_module("horovod.torch.distributed")


def puts_torch_on_hvd() -> bool:
    return os.environ.get("HVD_TORCH_BACKEND") == "hvd"


def is_hvdruns_launch() -> bool:
    """Whether torchrun's variables are from hvdrun, and not from a torchrun that it has started."""
    job = os.environ.get("HVD_JOB_ID")
    return bool(job) and os.environ.get("TORCHELASTIC_RUN_ID") == job


@functools.cache
def confine_hvdruns_store() -> None:
    """A program that picks a port of its own expects rank 0 to serve it, as without torchrun."""
    if not is_hvdruns_launch():
        return
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    create = rendezvous._create_c10d_store
    is_served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"

    @functools.wraps(create)
    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        is_ours = is_served and str(port) == os.environ.get("HVD_MASTER_PORT")
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(is_ours)
        return create(hostname, port, *args, **kwargs)

    rendezvous._create_c10d_store = create_store


def _warn_of_mpi() -> None:
    if os.environ.get("HOROVOD_RANK") == "0" and os.environ.get("HOROVOD_SIZE") != "1":
        print(
            "hvd: warning: this program uses mpi4py, but hvdrun has not launched it through MPI, "
            "so each rank is alone in MPI.COMM_WORLD. Use hvdrun --mpi, or mpirun.",
            file=sys.stderr,
        )
