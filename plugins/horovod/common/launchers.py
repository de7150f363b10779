"""The launchers whose variables libhvd reads, in its order: see client/bootstrap/launchers.cc."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple


class Launcher(NamedTuple):
    required: tuple[str, ...]  # The variables that show that this launcher started the process.
    size: str | None  # If this variable is 1, each process that calls init() is a job of its own.
    job: tuple[str, ...]  # The variables that tell two jobs of this launcher apart.


SUPERVISED = Launcher(("HVD_WORKER_ID", "HVD_JOB_ID"), None, ())
_VARIABLES_ALONE = Launcher(
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    "HOROVOD_SIZE",
    ("HVD_JOB_ID", "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
)
TORCHRUN = Launcher(
    ("RANK", "WORLD_SIZE"), "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
)
_SCHEDULERS_AND_MPI = (
    Launcher(("OMPI_COMM_WORLD_RANK",), "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    Launcher(("PMI_RANK",), "PMI_SIZE", ("PMI_FD", "PMI_PORT", "SLURM_STEP_ID")),
    Launcher(("MV2_COMM_WORLD_RANK",), "MV2_COMM_WORLD_SIZE", ()),
    Launcher(("JSM_NAMESPACE_RANK",), "JSM_NAMESPACE_SIZE", ("PMIX_NAMESPACE",)),
    Launcher(("FLUX_TASK_RANK",), "FLUX_JOB_SIZE", ("FLUX_JOB_ID",)),
    Launcher(
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        "SLURM_STEP_NUM_TASKS",
        ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
    Launcher(("PALS_RANKID",), "PMI_SIZE", ("PALS_APID",)),
    Launcher(("PMIX_RANK",), None, ("PMIX_NAMESPACE",)),
)


def _is_typed_into_srun_shell() -> bool:
    """After `srun --pty bash`, a command is one process, though the step has more tasks."""
    if not os.environ.get("SLURM_PTY_PORT") or os.environ.get("SLURM_PROCID") != "0":
        return False
    if not (task := os.environ.get("SLURM_TASK_PID", "")).isdigit():
        return True
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{task}/cmdline").read_bytes().split(b"\0")[1:]
        return all(word[:1] in b"-" for word in words) and os.getpgid(int(task)) != os.getpgrp()
    return False


def present() -> list[Launcher]:
    """Those whose variables are set. The first is the one that init() follows."""
    is_default = os.environ.get("WORLD_SIZE") == "1" and not os.environ.get("TORCHELASTIC_RUN_ID")
    if os.environ.get("MASTER_ADDR") and not is_default:
        others = [TORCHRUN, *_SCHEDULERS_AND_MPI]
    else:
        larger = [each for each in _SCHEDULERS_AND_MPI if os.environ.get(each.size or "") != "1"]
        others = [*larger, TORCHRUN, *(each for each in _SCHEDULERS_AND_MPI if each not in larger)]
    if _is_typed_into_srun_shell():
        others = [each for each in others if each.size != "SLURM_STEP_NUM_TASKS"]
    candidates = [SUPERVISED, _VARIABLES_ALONE, *others]
    return [each for each in candidates if all(map(os.environ.get, each.required))]


def job_size() -> int | None:
    """The size of the job that init() would join, or None if only libhvd can find that out."""
    launcher = next((each for each in present() if each is not SUPERVISED), None)
    size = os.environ.get(launcher.size or "", "") if launcher else "1"
    return int(size) if size.isdigit() else None


def host_name() -> str:
    """As the launcher knows it, if one has said."""
    return os.environ.get("HOROVOD_HOSTNAME") or os.uname().nodename
