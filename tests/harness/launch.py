"""Scripts and functions under hvdrun."""

import inspect
import pickle
import sys
import tempfile
import textwrap
from pathlib import Path

from harness.job import Job


def start(program, *args, np=None, hosts=None, flags=(), python=sys.executable, via=(), **options):
    """Starts `program` on every rank and returns the Job.

    program: a module-level function, whose arguments and result are pickled; the Path of a script;
        or Python source.
    hosts: as for -H. `localhost`, `127.0.0.1`, `127.0.0.2` and so on are distinct hosts.
    np: by default all slots of `hosts`, or 2.
    flags: more arguments for hvdrun.
    via: a command that runs hvdrun, such as ["taskset", "-c", "0"].
    options: env, cwd, timeout and stdin, as for Job.
    """
    folder = tempfile.TemporaryDirectory(prefix="hvd-test-")
    if callable(program):
        Path(folder.name, "arguments").write_bytes(pickle.dumps(args))
        words = ["-m", "harness", inspect.getfile(program), program.__name__, folder.name]
    elif isinstance(program, Path):
        words = [program, *args]
    else:
        script = Path(folder.name, "script.py")
        script.write_text(textwrap.dedent(program))
        words = [script, *args]
    placement = ["-np", np or count_slots(hosts), *(["-H", hosts] if hosts else [])]
    return Job([*via, "hvdrun", *placement, *flags, python, *words], folder=folder, **options)


def run(program, *args, check=True, **options):
    """Like start(), but waits and returns the Result. With `check`, the job must succeed."""
    with start(program, *args, **options) as job:
        return job.wait(check)


def count_slots(hosts):
    return sum(int(host.rpartition(":")[2]) for host in hosts.split(",")) if hosts else 2
