"""Writes the newest sound commit of a state folder as an ordinary checkpoint."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from horovod.common.array_kinds import KINDS, NUMPY, HostArray, named_arrays
from horovod.common.durable import commits
from horovod.common.durable.packing import Unpickler, dumps, tensor_maker
from horovod.common.exceptions import HorovodStateError


class _Unknown:
    """Stands in for a class that only the training script has."""

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = _ignore


class _WithoutScript(Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return _Unknown if module == "__main__" else super().find_class(module, name)
        except (ImportError, AttributeError):
            return _Unknown


def _holds_unknown(value: Any) -> bool:
    found = []

    def refer(item: Any) -> bool | None:
        found.append(item is _Unknown or isinstance(item, _Unknown))
        return found[-1] or type(item) in KINDS or None

    dumps(value, refer)
    return any(found)


def _flattened(checkpoint: Any) -> dict[str, HostArray]:
    return {path or "value": KINDS[type(it)].to_host(it) for path, it in named_arrays(checkpoint)}


def _write_torch(checkpoint: Any, path: Path) -> None:
    import torch

    with open(path, "wb") as file:
        torch.save(checkpoint, file)


def _write_safetensors(checkpoint: Any, path: Path) -> None:
    commits.write_tensors(path, _flattened(checkpoint))


def _write_npz(checkpoint: Any, path: Path) -> None:
    tensors = _flattened(checkpoint)
    if any(it.dtype == "bfloat16" for it in tensors.values()):
        raise HorovodStateError("an .npz file can't hold bfloat16: use .safetensors")
    with open(path, "wb") as file:
        np.savez(file, **{name: NUMPY.from_host(it, None) for name, it in tensors.items()})


_WRITERS: dict[str, Callable[[Any, Path], None]] = {
    ".pt": _write_torch,
    ".pth": _write_torch,
    ".safetensors": _write_safetensors,
    ".npz": _write_npz,
}


def _read(folder: Path) -> commits.Commit:
    if (folder / commits.MANIFEST).exists():
        return commits.read(folder)
    commit, damage = commits.Commits(folder).read_newest()
    for place, what in damage.items():
        print(f"hvdctl: warning: {place} is damaged: {what}", file=sys.stderr)
    if commit is None:
        raise HorovodStateError(f"{folder} holds no sound commit")
    return commit


def export(folder: Path, file: Path, only: str | None) -> str:
    commit = _read(folder)
    maker = tensor_maker(commit.tensors, as_stored=False)
    checkpoint = _WithoutScript(commit.values, maker).load()["checkpoint"]
    if only is not None and only not in checkpoint:
        raise HorovodStateError(f"the state has no {only}, but {', '.join(checkpoint)}")
    for name in [name for name in checkpoint if only in (None, name)]:
        if _holds_unknown(checkpoint[name]):
            why = f"{name} needs a class that only the training script has"
            if only:
                raise HorovodStateError(why)
            print(f"hvdctl: warning: {why}, and is left out", file=sys.stderr)
            del checkpoint[name]
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        _WRITERS[file.suffix](checkpoint if only is None else checkpoint[only], draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    return f"wrote commit {commit.manifest['number']} of {commit.manifest['time']} to {file}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="hvdctl export-state", description=__doc__)
    parser.add_argument("folder", type=Path, help="a state folder, or one commit in it")
    parser.add_argument(
        "file", type=Path, help=".pt or .pth for all values; .safetensors or .npz for the tensors"
    )
    parser.add_argument("--only", metavar="NAME", help="one of the state's values, such as model")
    options = parser.parse_args()
    if options.file.suffix not in _WRITERS:
        parser.error(f"the file's name must end in one of {', '.join(_WRITERS)}")
    try:
        print(export(options.folder, options.file, options.only))
    except commits.Damaged as error:
        sys.exit(f"hvdctl: {options.folder} is damaged: {error}")
    except (OSError, ImportError, HorovodStateError) as error:
        sys.exit(f"hvdctl: {error}")


if __name__ == "__main__":
    main()
