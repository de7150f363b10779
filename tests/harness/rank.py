"""One rank's call of a launched function."""

import importlib
import os
import pickle
import sys
from pathlib import Path


def import_file(path):
    """Imports a file under the name that pytest gives it."""
    folder, name = Path(path).parent, Path(path).stem
    while (folder / "__init__.py").exists():
        folder, name = folder.parent, f"{folder.name}.{name}"
    sys.path.insert(0, str(folder))
    return importlib.import_module(name)


def main(file, function, folder):
    # Read first: an elastic job renumbers its ranks.
    worker = os.environ.get("HVD_WORKER_ID", "")
    number = worker if worker.isdigit() else os.environ["HOROVOD_RANK"]
    call = getattr(import_file(file), function)
    value = call(*pickle.loads(Path(folder, "arguments").read_bytes()))
    Path(folder, f"{number}.value").write_bytes(pickle.dumps(value))
