"""Finds the newest sound commit in all the job's folders, and brings it to rank 0."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from horovod.common.array_kinds import HostArray
from horovod.common.arrays import broadcast_arrays
from horovod.common.durable import commits
from horovod.common.durable.commits import Commit, Commits
from horovod.common.durable.packing import Unpickler, tensor_maker
from horovod.common.exceptions import HorovodStateError
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.runtime import runtime


def refuse_other_model(folder: Path, manifest: Mapping[str, Any], own: Mapping[str, str]) -> None:
    """The program may begin as the commit's program began, or as that had become."""
    if own in (manifest["origin"], manifest["outline"]):
        return
    stored = manifest["origin"]
    name = next(name for name in {**own, **stored} if own.get(name) != stored.get(name))
    raise HorovodStateError(
        f"the state folder {folder} holds another model's state: {name} is "
        f"{stored.get(name, 'absent')} there, and {own.get(name, 'absent')} in this program. Give "
        "this job a folder of its own"
    )


def _bring_to_rank_0(commit: Commit | None, source: int) -> Commit:
    own = commit if runtime.topology.rank == source else None
    tensors = own.tensors if own else {}
    specs = {name: (it.dtype, it.shape, it.data.size) for name, it in tensors.items()}
    head = own and (own.manifest, own.values, specs)
    manifest, values, specs = broadcast_object(head, source, "state.commit")
    sent = [tensors[name].data if own else np.empty(specs[name][2], np.uint8) for name in specs]
    received = zip(specs, broadcast_arrays(sent, None, source), strict=True)
    return Commit(
        manifest,
        values,
        {name: HostArray(specs[name][0], specs[name][1], it) for name, it in received},
    )


def load_newest(led: Commits | None, outline: Mapping[str, str]) -> dict[str, Any] | None:
    """A collective, in which each leader gives its folder. Only rank 0 gets the values, if any."""
    commit, damage, problem = None, dict[Path, str](), None
    try:
        if led:
            commit, damage = led.read_newest()
        if led and commit:
            refuse_other_model(led.folder, commit.manifest, outline)
    except (OSError, HorovodStateError) as error:
        problem = str(error)
    faults = [f"{place} is damaged: {what}" for place, what in damage.items()]
    found = (commit.manifest["number"] if commit else 0), faults, problem
    numbers, all_faults, problems = zip(*allgather_object(found, "state.newest"), strict=True)
    if any(problems):
        raise HorovodStateError(next(filter(None, problems)))
    if not any(numbers) and any(all_faults):
        raise HorovodStateError(
            f"no commit can be resumed from: {'; '.join(next(filter(None, all_faults)))}. To start "
            "afresh, remove the folder"
        )
    for place, fault in zip(damage, faults, strict=True):
        print(f"hvd: warning: {fault}; it is now {commits.set_aside(place).name}", file=sys.stderr)
    source = numbers.index(max(numbers))
    if source != 0:
        commit = _bring_to_rank_0(commit, source)
    if not commit or not led or runtime.topology.rank != 0:
        return None
    where = f" on the host of rank {source}" if source else ""
    print(
        f"hvd: resuming from commit {commit.manifest['number']} of {commit.manifest['time']} in "
        f"{led.folder}{where}",
        file=sys.stderr,
    )
    return dict(Unpickler(commit.values, tensor_maker(commit.tensors)).load())
