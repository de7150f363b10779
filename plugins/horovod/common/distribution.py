"""Libraries ask importlib.metadata for Horovod's version before they import it."""

from importlib import metadata
from pathlib import Path
from typing import Any

import horovod


class Horovod(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        text = f"Metadata-Version: 2.1\nName: horovod\nVersion: {horovod.__version__}\n"
        return (
            text + "Summary: Horovod's API, provided by hvd\n" if filename == "METADATA" else None
        )

    def locate_file(self, path: Any) -> Path:
        return Path(horovod.__file__).parent.parent / str(path)
