"""Runs real jobs for tests. Needs only pytest and an installed hvd.

run(function_or_script, hosts="localhost:2,127.0.0.1:1")   a job from start to end
start(...)                                                 the same, to act on while it runs
run_command([...]), start_command([...])                   any command line, watched alike
CaseTable                                                  many tests in one job
Cluster                                                    hosts as network namespaces, with sshd
"""

from harness.cases import CaseTable, Layout
from harness.cluster import Cluster
from harness.job import Job, Result, run_command, start_command, wait_until, wait_until_stopped
from harness.launch import run, start

__all__ = [
    "CaseTable",
    "Cluster",
    "Job",
    "Layout",
    "Result",
    "run",
    "run_command",
    "start",
    "start_command",
    "wait_until",
    "wait_until_stopped",
]
