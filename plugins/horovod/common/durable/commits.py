"""The files of the commits in a state folder."""

import contextlib
import datetime
import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from horovod.common.array_kinds import HostArray
from horovod.common.exceptions import HorovodStateError

VERSION = 1
KEPT = 2
MANIFEST = "manifest.json"
VALUES = "values.pickle"
# NumPy's names for safetensors' dtypes. An array of any other stays inside the pickle.
DTYPE_NAMES = {
    **{
        f"{code}{bits}": f"{name}{bits}"
        for code, name in [("I", "int"), ("U", "uint")]
        for bits in (8, 16, 32, 64)
    },
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "BOOL": "bool"},
}


class Damaged(Exception):
    """A commit's files are not what its manifest says."""


class Commit(NamedTuple):
    manifest: dict[str, Any]
    values: bytes
    tensors: dict[str, HostArray]


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _seal(path: Path) -> dict[str, Any]:
    """Puts the file on the disk, and returns its entry for the manifest."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(4 << 20):
            digest.update(piece)
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def write_tensors(path: Path, tensors: Mapping[str, HostArray]) -> dict[str, Any]:
    """Returns the file's entry for the manifest."""
    import safetensors

    specs = {
        name: safetensors.TensorSpec(
            dtype=it.dtype, shape=it.shape, data_ptr=it.data.ctypes.data, data_len=it.data.nbytes
        )
        for name, it in tensors.items()
    }
    try:
        safetensors.serialize_file(specs, path)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library ignores the umask.
    return _seal(path)


def write_bytes(path: Path, data: bytes) -> dict[str, Any]:
    path.write_bytes(data)
    return _seal(path)


def _checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _read_manifest(place: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((place / MANIFEST).read_bytes())
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.pop("sha256", None) != _checksum(manifest):
        raise Damaged(f"its {MANIFEST} is cut short or changed")
    if manifest["version"] > VERSION:
        raise HorovodStateError(
            f"{place} is in version {manifest['version']} of the format, and this hvd reads up to "
            f"version {VERSION}: upgrade hvd"
        )
    return manifest


def _read_file(place: Path, name: str, entry: Mapping[str, Any]) -> bytes:
    try:
        data = (place / name).read_bytes()
    except FileNotFoundError:
        raise Damaged(f"its {name} is missing") from None
    if len(data) != entry["bytes"]:
        raise Damaged(f"its {name} has {len(data)} bytes, not {entry['bytes']}")
    if hashlib.sha256(data).hexdigest() != entry["sha256"]:
        raise Damaged(f"its {name} does not match its checksum")
    return data


def read(place: Path) -> Commit:
    """Nothing is parsed before its checksum has matched."""
    import safetensors

    manifest = _read_manifest(place)
    files, tensors = dict(manifest["files"]), {}
    values = _read_file(place, VALUES, files.pop(VALUES))
    for file, entry in files.items():
        for name, it in safetensors.deserialize(_read_file(place, file, entry)):
            if manifest["tensors"].get(name) == file:
                data = np.frombuffer(it["data"], np.uint8)
                tensors[name] = HostArray(DTYPE_NAMES[it["dtype"]], tuple(it["shape"]), data)
    return Commit(manifest, values, tensors)


class Commits:
    """The numbered commits of one folder. One is complete once it has its manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _places(self) -> dict[int, Path]:
        """Newest first."""
        names = (re.fullmatch(r"commit-([0-9]+)", name) for name in os.listdir(self.folder))
        return dict(sorted(((int(it[1]), self.folder / it[0]) for it in names if it), reverse=True))

    def highest_number(self) -> int:
        return next(iter(self._places()), 0)

    def complete(self) -> dict[int, Path]:
        return {number: it for number, it in self._places().items() if (it / MANIFEST).exists()}

    def newest_manifest(self) -> dict[str, Any] | None:
        for place in self.complete().values():
            with contextlib.suppress(Damaged, FileNotFoundError):
                return _read_manifest(place)
        return None

    def read_newest(self) -> tuple[Commit | None, dict[Path, str]]:
        """Returns the newest sound commit, and what is wrong with each newer one."""
        damage: dict[Path, str] = {}
        for place in self.complete().values():
            try:
                return read(place), damage
            except Damaged as error:
                damage[place] = str(error)
        return None, damage

    def begin(self, number: int) -> Path:
        place = self.folder / f"commit-{number:012}"
        place.mkdir()
        return place

    def finish(self, place: Path, number: int, contents: Mapping[str, Any]) -> None:
        """All files in `contents` are on the disk by now."""
        time = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        manifest = {"version": VERSION, "number": number, "time": time, **contents}
        draft = place / f"{MANIFEST}.draft"
        write_bytes(
            draft, json.dumps(manifest | {"sha256": _checksum(manifest)}, indent=1).encode()
        )
        _flush(place)
        draft.rename(place / MANIFEST)
        _flush(place)
        _flush(self.folder)

    def prune(self) -> None:
        """Spares an unfinished commit unless a newer one is complete: it may be in the making."""
        kept = list(self.complete())[:KEPT]
        for number, place in self._places().items():
            if kept and number < kept[0] and number not in kept:
                discard(place)


def discard(place: Path) -> None:
    # The manifest goes first, so that a kill leaves an unfinished commit and not a damaged one.
    with contextlib.suppress(OSError):
        (place / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(place)


def set_aside(place: Path) -> Path:
    """Keeps a damaged commit for people to look at, where it counts for nothing."""
    return place.rename(place.with_name(f"damaged-{place.name}-{os.urandom(4).hex()}"))
