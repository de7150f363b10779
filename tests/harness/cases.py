"""Many tests in one job, since starting a framework's ranks takes seconds.

    table = CaseTable("localhost:2", "localhost:2,127.0.0.1:1", setup=hvd.init)

    @table.case(dtype=[torch.float32, torch.int64])
    def test_sum(dtype):
        assert hvd.allreduce(torch.ones(1, dtype=dtype), op=hvd.Sum) == hvd.size()

Each case runs on every rank, in the file's order, in one job per layout, and is a pytest test of
its own. Only selected cases run. After a crash or hang a new job takes the remaining ones.
"""

import dataclasses
import faulthandler
import functools
import inspect
import itertools
import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

from harness import launch, rank

MAX_JOBS = 5  # Per layout, so that a broken runtime does not cost a launch per case.


@dataclasses.dataclass(eq=False)
class Layout:
    """In place of a host list, for a job that also needs its own environment or pytest marks."""

    name: str
    hosts: str = "localhost:2"
    env: dict = dataclasses.field(default_factory=dict)
    marks: tuple = ()


class CaseTable:
    def __init__(self, *layouts, setup=None, case_timeout=60, timeout=600, **options):
        """`layouts` are host lists. Each rank first calls `setup`. `options` go to start()."""
        self.layouts = layouts or ("localhost:2",)
        self.setup = setup
        self.case_timeout = case_timeout
        self.cases = {}
        self._options = dict(options, timeout=timeout)
        self._outcomes = {}

    def case(self, function=None, /, *, layouts=None, **axes):
        """Makes a test for each layout and each combination of the values of `axes`.

        An axis is a list of any values, or a dict from the labels to show to the values.
        """
        if function is None:
            return functools.partial(self.case, layouts=layouts, **axes)
        parameters = []
        for combination in itertools.product(*map(_labelled, axes.values())):
            labels = [label for label, _ in combination]
            key = f"{len(self.cases)} {function.__name__}"
            values = dict(zip(axes, (value for _, value in combination), strict=True))
            self.cases[key] = functools.partial(function, **values)
            for layout in layouts or self.layouts:
                shown, marks = "-".join([_full(layout).name, *labels]), _full(layout).marks
                parameters.append(pytest.param((self, layout, key), id=shown, marks=marks))

        @pytest.mark.parametrize("table_case", parameters)
        def test(request, table_case):
            self._report(request.session, inspect.unwrap(function), *table_case[1:])

        test.__name__, test.__doc__ = function.__name__, function.__doc__
        test.pytestmark += getattr(function, "pytestmark", [])
        return test

    def _report(self, session, function, layout, key):
        if (layout, key) not in self._outcomes:
            pending = [each for each in _selected(session, self, layout) if each != key]
            self._run(inspect.getfile(function), function.__globals__, layout, [key, *pending])
        outcome, text = self._outcomes[layout, key]
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    def _run(self, file, namespace, layout, keys):
        name = next(name for name, value in namespace.items() if value is self)
        options = dict(self._options, hosts=_full(layout).hosts)
        options["env"] = (options.get("env") or {}) | _full(layout).env
        size = options.get("np") or launch.count_slots(options["hosts"])
        for _ in range(MAX_JOBS):
            with tempfile.TemporaryDirectory(prefix="hvd-cases-") as folder:
                try:
                    launch.run(run_cases, file, name, keys, folder, **options)
                    problem = ""
                except AssertionError as error:
                    problem = str(error)
                logs = [_read_log(folder, each) for each in range(size)]
            finished = list(itertools.takewhile(lambda k, ls=logs: all(k in x for x in ls), keys))
            for key in finished:
                self._outcomes[layout, key] = _merge(logs, key)
            # A job that fails after its last case, say by leaving a process behind, fails that one.
            culprit, *rest = keys[len(finished) :] or keys[-1:]
            if culprit not in finished and finished and _merge(logs, finished[-1])[0] == "failed":
                rest = [culprit, *rest]  # That failure may be what ended the job.
            elif problem or culprit not in finished:
                self._outcomes[layout, culprit] = "failed", f"{_merge(logs, culprit)[1]}\n{problem}"
            keys = rest
            if not keys or not any("setup" in log for log in logs):
                break
        for key in keys:
            self._outcomes[layout, key] = "failed", f"not run, after the job died in case {culprit}"


def _full(layout):
    return layout if isinstance(layout, Layout) else Layout(layout, layout)


def _labelled(axis):
    if isinstance(axis, dict):
        return [(str(label), value) for label, value in axis.items()]
    return [(getattr(value, "__name__", str(value)), value) for value in axis]


def _selected(session, table, layout):
    for item in session.items:
        case = getattr(item, "callspec", None) and item.callspec.params.get("table_case")
        marks = [*item.iter_markers("skip"), *item.iter_markers("skipif")]
        skipped = any(mark.name == "skip" or mark.args[0] for mark in marks)
        if case and case[:2] == (table, layout) and not skipped:
            yield case[2]


def _read_log(folder, number):
    path = Path(folder, str(number))
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {key: (outcome, text) for key, outcome, text in map(json.loads, lines)}


def _merge(logs, key):
    entries = {number: log[key] for number, log in enumerate(logs) if key in log}
    for wanted in ("failed", "skipped"):
        texts = [f"rank {n}: {text}" for n, (outcome, text) in entries.items() if outcome == wanted]
        if texts:
            return wanted, "\n".join(texts)
    return "passed", ""


def _attempt(case):
    try:
        case()
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except (Exception, pytest.fail.Exception):
        return "failed", traceback.format_exc()
    return "passed", ""


def _all_finish(folder, key):
    """After a failure, the other ranks may be waiting for this one in a collective."""
    for _ in range(150):
        if all(key in _read_log(folder, each) for each in range(int(os.environ["HOROVOD_SIZE"]))):
            return True
        time.sleep(0.02)
    return False


def run_cases(file, name, keys, folder):
    """One rank's side."""
    table = getattr(rank.import_file(file), name)
    faulthandler.enable()
    with open(Path(folder, os.environ["HOROVOD_RANK"]), "w", buffering=1) as log:
        if table.setup:
            table.setup()
        print(json.dumps(["setup", "passed", ""]), file=log)
        for key in keys:
            faulthandler.dump_traceback_later(table.case_timeout, exit=True)
            outcome, text = _attempt(table.cases[key])
            print(json.dumps([key, outcome, text]), file=log)
            if outcome == "failed" and not _all_finish(folder, key):
                sys.stdout.flush()
                os._exit(1)
        faulthandler.cancel_dump_traceback_later()
