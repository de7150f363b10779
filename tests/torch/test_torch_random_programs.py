"""DistributedOptimizer against one process, on the random programs of optimizer_programs.py."""

import contextlib
import os
import random
import sys
import threading
import warnings

import pytest
import torch
from optimizer_programs import OneProcess, OneRank, generate, names_submitted, sharded
from torch_support import CASE_TIMEOUT, PAIR, UNEVEN, assert_equal, assert_same_on_all_ranks, start

import horovod.torch as hvd
from harness import CaseTable

pytestmark = pytest.mark.gpu
table = CaseTable(UNEVEN, setup=start, case_timeout=500, timeout=3000)


def run_on_this_rank(program, reads):
    with names_submitted() as names:
        weights = OneRank(program, reads).run()
    # Only the first optimizer with these shapes compares them, and a guard's count runs on.
    others = ("optimizer_shapes", "hvd.guard")
    return weights, sorted(name for name in names if not name.startswith(others))


@contextlib.contextmanager
def blaming(program):
    description = f"seed {program.seed}, with {hvd.size()} ranks:\n{program}"

    def give_up():
        print("stuck in", description, file=sys.stderr, flush=True)
        os._exit(1)

    watchdog = threading.Timer(CASE_TIMEOUT / 4, give_up)
    watchdog.start()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.filterwarnings("ignore", "Using backward.. with create_graph")
            warnings.filterwarnings("ignore", "grad and param do not obey the gradient layout")
            yield
    except (Exception, pytest.fail.Exception) as error:
        raise AssertionError(description) from error
    finally:
        watchdog.cancel()


def check(seed, form=lambda program: program):
    program = form(generate(seed, hvd.size()))
    with blaming(program):
        weights, names = run_on_this_rank(program, reads=True)
        tolerance = {"fp16": 2e-2, "none": 1e-9}[program.compression]
        expected = OneProcess(program, hvd.size()).run()
        torch.testing.assert_close(weights, expected, atol=tolerance, rtol=tolerance)
        assert_same_on_all_ranks([weights])
        # Without the reads, the same collectives give the same bits.
        unread_weights, unread_names = run_on_this_rank(program, reads=False)
        assert names == unread_names
        assert_equal(weights, unread_weights)


def check_a_write_on_one_rank(seed):
    """Rank 0 alone changes a gradient after the last pass. It counts, or rank 0 gets an error."""
    program, choose = generate(seed, hvd.size()), random.Random(seed)
    program.scaler = False
    step = [item for item in program.steps[0] if item[0] in ("zero_grad", "backward", "read")]
    write = "multiply_own", [0], choose.randrange(program.parameters), choose.choice([0, -1, 1.5])
    program.steps = [[*step, write, ("step", "plain")]]
    with blaming(program):
        weights = None
        try:
            weights = OneRank(program).run()
        except AssertionError as error:
            assert "replicas would differ" in str(error)
        outcomes = hvd.allgather_object(weights is not None)
        if outcomes[0]:
            assert all(outcomes)
            assert_same_on_all_ranks([weights])
    return outcomes[0]


@table.case(first=[0, 40])
def test_random_programs(first):
    for seed in range(first, first + 40):
        check(seed)


@table.case(first=[0, 40])
def test_random_programs_in_shares(first):
    for seed in range(first, first + 40):
        check(seed, sharded)


@table.case
def test_a_write_on_one_rank_never_parts_the_replicas():
    assert {check_a_write_on_one_rank(seed) for seed in range(40)} == {False, True}


@table.case(first=[1000, 2000, 3000], layouts=[PAIR, UNEVEN])
@pytest.mark.extended
def test_many_random_programs(first):
    for seed in range(first, first + 500):
        check(seed)
        check(seed, sharded)
        check_a_write_on_one_rank(seed)
