"""Averaging the logs of an epoch, whose keys may differ between ranks."""

import collections
import pickle
import re
from typing import Any

import numpy as np

from horovod._keras.names import without_keras_numbers
from horovod.common import basics
from horovod.common.arrays import Collective
from horovod.common.constants import ALLREDUCE, Sum
from horovod.common.exceptions import HorovodMismatchError


def average_logs(logs: dict[Any, Any], model: Any) -> None:
    """Replaces each number by its average over the ranks that have a number for its key."""
    arrays = {key: array for key, value in logs.items() if (array := _numbers(value)) is not None}
    keys = _keys_by_stem(list(arrays), model)
    every = _gather({stem: [arrays[key] for key in each] for stem, each in keys.items()})
    # Every rank checks every stem, so that all ranks raise or none does.
    for stem in dict.fromkeys(stem for entries in every for stem in entries):
        shapes = {tuple(x.shape for x in entries[stem]) for entries in every if stem in entries}
        if len(shapes) > 1:
            raise HorovodMismatchError(
                f"the ranks' logs for {stem} can't be averaged: they have the shapes "
                f"{sorted(shapes)}. Give different metrics different names"
            )
    for stem, namesakes in keys.items():
        for place, key in enumerate(namesakes):
            mean = np.mean([entries[stem][place] for entries in every if stem in entries], axis=0)
            logs[key] = mean if mean.ndim else float(mean)


def _numbers(value: Any) -> Any:
    """The value as an array of float64, or None if it is something else, such as text."""
    if hasattr(value, "detach"):  # A PyTorch tensor.
        value = value.detach().cpu().double()
    try:
        array = np.asarray(value)
    except ValueError:  # Lists of different lengths.
        return None
    is_real = array.dtype.kind in "fiub" or array.dtype.name == "bfloat16"
    return array.astype(np.float64) if is_real else None


def _keys_by_stem(keys: list[Any], model: Any) -> dict[str, list[Any]]:
    """A metric may be auc on one rank and auc_1 on another. Both have the stem auc."""
    metrics = list(getattr(model, "metrics", ()))
    metrics += [inner for metric in metrics for inner in getattr(metric, "metrics", ())]
    names = [each.name for each in (*metrics, *getattr(model, "layers", ()))]
    numbered = [name for name in names if re.search(r"_\d", name)]
    stems = collections.defaultdict(list)
    for key in sorted(keys, key=lambda key: [*map(int, re.findall(r"\d+", str(key)))]):
        is_from_model = isinstance(key, str) and any(f"_{x}_" in f"_{key}_" for x in numbered)
        stems[repr(without_keras_numbers(key) if is_from_model else key)].append(key)
    return stems


def _gather(own: Any) -> list[Any]:
    """Like allgather_object(), but made of allreduces, which leave out the ranks in join()."""
    rank, payload = basics.rank(), pickle.dumps(own)
    sizes = np.zeros(basics.size(), np.int64)
    sizes[rank] = len(payload)
    (sizes,) = Collective(ALLREDUCE, "metrics.sizes", op=Sum).on_arrays([sizes])
    ends = sizes.cumsum()
    data = np.zeros(ends[-1], np.uint8)
    data[ends[rank] - len(payload) : ends[rank]] = np.frombuffer(payload, np.uint8)
    (data,) = Collective(ALLREDUCE, "metrics", op=Sum).on_arrays([data])
    return [pickle.loads(part.tobytes()) for part in np.split(data, ends[:-1]) if part.size]
