"""A rank that needs no framework and no package but hvd, for launchers other than hvdrun."""

import re
import sys
import textwrap

PRELUDE = """
import os, sys, time
from array import array
from horovod.common import basics as hvd
from horovod.common.constants import ALLREDUCE, Sum
from horovod.common.runtime import runtime

def total(name="smoke", count=1):
    values = array("i", [hvd.rank() + 1]) * count
    runtime.session.run(ALLREDUCE, values, values, name, 0, Sum)
    return values[-1]

def report():
    place = hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()
    os.write(1, b"place %d %d %d %d sum %d\\n" % (*place, total()))

"""


def command(source="hvd.init(); report()", python=sys.executable):
    return [python, "-c", PRELUDE + textwrap.dedent(source)]


def seen(output):
    return sorted(
        tuple(map(int, it)) for it in re.findall(r"place (\d+) (\d+) (\d+) (\d+) sum (\d+)", output)
    )


def expected(*local_sizes):
    """What report() gives if ranks fill hosts of these sizes in order."""
    size = sum(local_sizes)
    seats = [(local_rank, count) for count in local_sizes for local_rank in range(count)]
    return [(rank, size, *seat, size * (size + 1) // 2) for rank, seat in enumerate(seats)]
