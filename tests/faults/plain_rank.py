"""Collectives on NumPy arrays. Ranks without a framework start in a fraction of the time."""

from horovod.common.constants import ALLREDUCE, GLOBAL_SET_ID, Sum
from horovod.common.runtime import runtime


def start_sum(values, name):
    return runtime.session.submit(ALLREDUCE, values, values, name, GLOBAL_SET_ID, Sum)


def add_up(values, name):
    runtime.session.run(ALLREDUCE, values, values, name, GLOBAL_SET_ID, Sum)
    return values
