"""How a rank reaches the `callbacks` that its driver gave to run() or execute()."""

from typing import Any

_queue: Any = None


def configure(queue: Any) -> None:
    global _queue
    _queue = queue


def log(info_dict: dict[str, Any]) -> bool:
    """Sends the item to the driver. Returns False if the driver has no callbacks."""
    if _queue is not None:
        _queue.put(info_dict)
    return _queue is not None
