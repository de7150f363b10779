"""horovodrun as a function, and as `python -m horovod.runner.launch`."""

import os
import sys
from typing import NoReturn

from horovod.runner.hvdrun import PROGRAMS


def run_commandline() -> NoReturn:
    """Replaces this process with hvdrun, which gets its arguments."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(PROGRAMS / "hvdrun", ["horovodrun", *sys.argv[1:]])


if __name__ == "__main__":
    run_commandline()
