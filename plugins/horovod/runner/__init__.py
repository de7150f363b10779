"""Starting jobs from Python."""

from collections.abc import Callable, Sequence
from typing import Any

from horovod.runner.hvdrun import JobFailed, launch

__all__ = ["run"]


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: int | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    encrypt: bool | None = None,
) -> list[Any]:
    """Calls func(*args, **kwargs) on every rank, through hvdrun, and returns the results by rank.

    An elastic job returns the first `min_num_proc` results. Raises ValueError if the arguments are
    wrong, and RuntimeError with hvdrun's report if the job fails.
    """
    num_proc = num_proc if np is None else np
    min_num_proc = min_num_proc if min_np is None else min_np
    if num_proc == 1:  # The default, which must not contradict a minimum.
        num_proc = min_num_proc or 1
    interfaces = network_interfaces or network_interface
    values = {
        "num-proc": num_proc,
        "min-num-proc": min_num_proc,
        "max-num-proc": max_num_proc if max_np is None else max_np,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interface": (
            interfaces if isinstance(interfaces, str | None) else ",".join(interfaces)
        ),
    }
    switches = {
        "disable-cache": disable_cache,
        "verbose": verbose,
        "gloo": use_gloo,
        "mpi": use_mpi,
        "encrypt": encrypt,
        "no-encrypt": encrypt is False,
    }
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags += [f"--{name}" for name, wanted in switches.items() if wanted]
    if cooldown_range:
        low, high = cooldown_range
        flags += ["--blacklist-cooldown-range", str(low), str(high)]
    try:
        results = launch(func, args, kwargs, flags, executable)
    except JobFailed as failure:
        # Existing programs look for these words, which are Horovod's.
        opening = "Horovod detected that one or more processes exited with an error"
        opening += " (hvdrun in the place of mpirun failed)" if use_mpi else ""
        raise RuntimeError(f"{opening}: {failure}") from None
    count = min_num_proc or num_proc or len(results)
    return (results + [None] * count)[:count]
