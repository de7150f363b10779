"""rank.py [FILE]: checks sums of many sizes. With a FILE, goes on until that exists."""

import itertools
import os
import sys
import time
from array import array

from horovod.common import basics as hvd
from horovod.common.agreement import on_any_rank
from horovod.common.constants import ALLREDUCE, Sum
from horovod.common.runtime import runtime

hvd.init()
total = hvd.size() * (hvd.size() + 1) // 2
for step in itertools.count(1):
    for count in (1, 5_000, 300_000):
        values = array("i", [step * (hvd.rank() + 1)]) * count
        runtime.session.run(ALLREDUCE, values, values, f"sum.{count}", 0, Sum)
        assert values == array("i", [step * total]) * count
    if step == 1:
        print(f"rank {hvd.rank()} is running", flush=True)
    is_over = os.path.exists(sys.argv[1]) if sys.argv[1:] else step == 5
    if on_any_rank("over", is_over)[0]:
        break
    time.sleep(0.2)
print(f"rank {hvd.rank()} of {hvd.size()} on {hvd.cross_size()} hosts is done", flush=True)
