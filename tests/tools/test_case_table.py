import os
import re
import sys

from harness import run, run_command

TABLE = """
import os, pytest
from harness import CaseTable

table = CaseTable()
seen = []

@table.case(value=[1, 2])
def test_shares_a_process(value):
    seen.append(value)
    assert seen == [1, 2][:value]

@table.case
def test_fails_on_one_rank():
    assert os.environ["HOROVOD_RANK"] == "0", "only here"

@table.case
def test_skips():
    pytest.skip("why not")

@table.case
def test_deselected():
    os._exit(1)

@table.case
def test_goes_on_in_the_same_job():
    assert seen

@table.case
def test_crashes():
    os._exit(3)

@table.case
def test_runs_in_a_new_job():
    assert not seen
"""


def test_each_case_gets_its_own_outcome(tmp_path):
    (tmp_path / "test_table.py").write_text(TABLE)
    command = [sys.executable, "-m", "pytest", "-v", "-k", "not deselected"]
    output = run_command(command, cwd=tmp_path, check=False).stdout
    assert re.findall(r"::test_(\w+)\S* ([A-Z]+)", output) == [
        ("shares_a_process", "PASSED"),
        ("shares_a_process", "PASSED"),
        ("fails_on_one_rank", "FAILED"),
        ("skips", "SKIPPED"),
        ("goes_on_in_the_same_job", "PASSED"),
        ("crashes", "FAILED"),
        ("runs_in_a_new_job", "PASSED"),
    ], output
    assert re.search(r"rank 1: Traceback.*only here", output, re.DOTALL)


def scaled_rank(factor):
    return int(os.environ["HOROVOD_RANK"]) * factor


def test_functions_return_values_by_rank():
    assert run(scaled_rank, 10, hosts="localhost:2,127.0.0.1:1").values == [0, 10, 20]
