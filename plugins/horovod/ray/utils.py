"""Names that Ray Train imports."""

from typing import Any

from horovod.runner.rendezvous import interface_variables as nics_to_env_var

__all__ = ["detect_nics", "nics_to_env_var"]


def detect_nics(settings: Any, all_host_names: Any, node_workers: Any = None) -> list[str]:
    """Only those that the user named: otherwise each agent finds its own route."""
    return list(settings.nics or ())
