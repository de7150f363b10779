"""What a launcher's variables say, for programs that ask before init()."""

import os

from horovod.common import launchers
from horovod.runner.common.util.secret import HOROVOD_SECRET_KEY


def get_env_rank_and_size() -> tuple[int, int]:
    """(0, 1) without a launcher."""
    for launcher in launchers.present():
        if size := os.environ.get(launcher.size or ""):
            return int(os.environ[launcher.required[0]]), int(size)
    return 0, 1


def is_exportable(name: str) -> bool:
    """Whether the variable may be passed to other hosts."""
    return not name.startswith("BASH_FUNC_") and name not in ("OLDPWD", HOROVOD_SECRET_KEY)
