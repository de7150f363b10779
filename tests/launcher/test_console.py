"""What users see of a job, and what they type into it."""

import re
import sys
import textwrap
import time

import pytest

from harness import Cluster, run_command, smoke, start_command
from harness.terminal import Terminal

HOSTS = ["-H", "localhost:2,127.0.0.1:1"]
AWAIT = """
import os, sys, time
rank = int(os.environ["HOROVOD_RANK"])
def await_file(name):
    while not os.path.exists(name): time.sleep(0.02)
"""


def python(source):
    return [sys.executable, "-c", AWAIT + textwrap.dedent(source)]


def hvdrun(*words, **options):
    return run_command(["hvdrun", *HOSTS, *words], **options)


def test_prefixes_can_be_left_out():
    assert sorted(hvdrun("--no-prefix", "printenv", "RANK").stdout.split("\n")) == ["", *"012"]


def test_hidden_ranks_still_reach_their_files_and_the_report(tmp_path):
    script = "echo said $RANK; [ $RANK != 1 ] || { sleep 0.5; exit 1; }"
    flags = ["--show-ranks", "0,2-2", "--output-filename", tmp_path]
    result = hvdrun(*flags, "sh", "-c", script, check=False)
    assert sorted(result.stdout.splitlines()) == ["[0]<stdout>:said 0", "[2]<stdout>:said 2"]
    assert (tmp_path / "rank.1/stdout").read_text() == "[1]<stdout>:said 1\n"
    assert "Last output of rank 1:\n    said 1" in result.stderr


@pytest.mark.parametrize("flag", ["--show-ranks=3", "--show-ranks=2-1", "--stdin-rank=3"])
def test_ranks_that_the_job_lacks_are_refused(flag):
    result = hvdrun(flag, "true", check=False)
    assert result.returncode == 2 and flag.partition("=")[0] in result.stderr


def test_only_the_cause_has_a_traceback_and_the_report_has_only_the_programs_tensors():
    source = """
        import torch, horovod.torch
        hvd.init()
        model = torch.nn.Linear(2, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = horovod.torch.DistributedOptimizer(optimizer, model.named_parameters())
        for step in range(5):
            model(torch.ones(2)).backward(); optimizer.step(); optimizer.zero_grad()
            total("loss")
            1 / (step != 3 or hvd.rank() != 2)
    """
    output, _, report = hvdrun(*smoke.command(source), check=False).stderr.partition("hvdrun: ")
    assert re.findall(r"\[(\d)\]<stderr>:Traceback", output) == ["2"]
    line = r"\[(\d)\]<stderr>:HorovodInternalError: .*rank 2 .* \(at <string>:\d+\)"
    assert sorted(re.findall(line, output)) == ["0", "1"]
    assert "rank 2 last submitted allreduce.loss, allreduce.weight, allreduce.loss\n" in report
    assert "optimizer_notes" not in report and "@" not in report


@pytest.mark.parametrize(
    ("flags", "handler"),
    [(["--log-level=INFO"], "raise"), ([], "raise KeyError('in the handler')")],
)
def test_a_survivor_keeps_its_traceback_on_request_or_for_an_error_of_its_own(flags, handler):
    source = f"""
        hvd.init(); total()
        hvd.rank() == 2 and os._exit(1)
        try: total()
        except Exception: {handler}
    """
    assert "[0]<stderr>:Traceback" in hvdrun(*flags, *smoke.command(source), check=False).stderr


def test_what_a_framework_raises_after_the_failure_is_hidden_only_if_it_is_that_failure():
    source = """
        import torch, torch.distributed as dist, horovod.torch
        dist.init_process_group("hvd")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        total()
        hvd.rank() == 2 and os._exit(1)
        hvd.rank() == 0 and model(torch.ones(1)).backward()
        try: total()
        except Exception: pass
        torch.save(1, "/no/such/folder/file")
    """
    output = hvdrun(*smoke.command(source), check=False).stderr.partition("hvdrun: ")[0]
    assert re.findall(r"\[(\d)\]<stderr>:.*Traceback", output) == ["1"]
    assert re.search(r"\[0\]<stderr>:.*HorovodInternalError: rank 2", output)


def test_the_chosen_rank_gets_all_of_standard_input(tmp_path):
    (tmp_path / "input").write_bytes(bytes(range(256)) * 5000)
    compare = f"cmp -s - {tmp_path}/input && echo same || echo other"
    for feed in ['"$@" <input', 'cat input | "$@"']:
        job = ["hvdrun", *HOSTS, "--stdin-rank", 2, "sh", "-c", compare]
        output = run_command(["sh", "-c", feed, "sh", *job], cwd=tmp_path).stdout
        assert sorted(re.findall(r"(\d).*:(\w+)", output)) == [
            *[("0", "other"), ("1", "other"), ("2", "same")]
        ]


def test_without_a_chosen_rank_standard_input_is_left_alone():
    script = "echo kept | { hvdrun -np 1 cat; cat; }"
    assert run_command(["sh", "-c", script]).stdout == "kept\n"


def test_ranks_take_turns_at_their_breakpoints(tmp_path):
    (tmp_path / "input").write_text("p f'value {mine}'\nc\n" * 3)
    source = "hvd.init()\nmine = hvd.rank() * 11\nbreakpoint()\nreport()"
    with open(tmp_path / "input") as given:
        result = hvdrun("--show-ranks", 0, *smoke.command(source), stdin=given)
    answers = re.findall(r"\[(\d)\]<stdout>:\(Pdb\) 'value (\d+)'", result.stdout)
    assert sorted(answers) == [("0", "0"), ("1", "11"), ("2", "22")], result.output
    assert "hvdrun: rank 2 on host 127.0.0.1 is at a breakpoint" in result.stderr


def test_a_step_into_a_collective_lets_the_next_rank_have_the_console(tmp_path):
    (tmp_path / "input").write_text("n\nc\nc\nc\n")
    with open(tmp_path / "input") as given:
        result = hvdrun(*smoke.command("hvd.init()\nbreakpoint()\nreport()\npass"), stdin=given)
    assert smoke.seen(result.stdout) == smoke.expected(2, 1)


def test_a_child_that_a_step_has_forked_does_not_keep_the_console(tmp_path):
    (tmp_path / "input").write_text("n\nn\nc\nc\n")
    source = """
        import multiprocessing
        child = multiprocessing.Process(target=time.sleep, args=[600], daemon=True)
        breakpoint()
        child.start()
        done = False
        breakpoint()
        print("done")
    """
    with open(tmp_path / "input") as given:
        assert "done" in run_command(["hvdrun", "-np", 1, *python(source)], stdin=given).stdout


@pytest.mark.root
def test_a_breakpoint_on_another_host_is_no_stall():
    source = "hvd.init(); total()\nif hvd.rank() == 1: breakpoint()\nreport()"
    stalls = ["--stall-check-warning-time-seconds=2", "--stall-check-shutdown-time-seconds=3"]
    with Cluster(2) as cluster:
        command = [*cluster.head.enter, "hvdrun", "-H", "node1,node2", *stalls]
        with Terminal([*command, *smoke.command(source)], env=cluster.env) as terminal:
            terminal.wait_for("[1]<stdout>:(Pdb)")
            time.sleep(5)
            terminal.type("p os.uname().nodename\n")
            terminal.wait_for("[1]<stdout>:'node2'")
            terminal.type("c\n")
            terminal.job.wait()
            lines = terminal.lines()
    assert [line for line in lines if "(Pdb)" in line] == [
        "[1]<stdout>:(Pdb) p os.uname().nodename",
        "[1]<stdout>:(Pdb) c",
    ]
    assert smoke.seen("\n".join(lines)) == smoke.expected(1, 1)
    assert "waited" not in "\n".join(lines)


def test_a_stall_after_a_breakpoint_still_counts(tmp_path):
    (tmp_path / "input").write_text("c\n")
    source = "hvd.init()\nif hvd.rank() == 1:\n breakpoint()\n time.sleep(600)\ntotal()"
    command = ["hvdrun", *HOSTS, "--stall-check-warning-time-seconds=1", *smoke.command(source)]
    with open(tmp_path / "input") as given, start_command(command, stdin=given) as job:
        assert job.wait_for_output("Some ranks have waited")


@pytest.mark.parametrize(
    ("flags", "redirection", "expected"),
    [
        ([], "", "True True"),
        (["--no-tty"], "", "False False"),
        ([], ">/dev/null", "False True"),
        ([], "| cat", "False False"),
    ],
)
def test_ranks_have_a_terminal_where_hvdrun_has_one_to_itself(flags, redirection, expected):
    program = python("print(os.isatty(1), os.isatty(2), file=sys.stderr)")
    with Terminal(["hvdrun", "-np", 1, *flags, *program], redirection=redirection) as terminal:
        terminal.job.wait()
        assert terminal.lines() == [f"[0]<stderr>:{expected}"]


def test_each_rank_keeps_its_own_bar_and_colours():
    source = """
        from tqdm import tqdm
        with tqdm(total=10, desc=f"bar{rank}", mininterval=0) as bar:
            for step in range(3 * (rank + 1)):
                bar.update()
                time.sleep(0.01)
            bar.write("\\x1b[31mred\\x1b[0m line")
            await_file("go")
            bar.update(10 - bar.n)
    """
    with Terminal(["hvdrun", *HOSTS, *python(source)]) as terminal:
        terminal.wait_for("red line", 3)
        lines = terminal.wait_for("it/s]", 3)
        bars = [f"[{n}]<stderr>:bar{n}:  {30 * (n + 1)}%" for n in range(3)]
        assert [line.partition("|")[0] for line in lines[3:]] == bars
        assert all(line.endswith("]") and len(line) > 90 for line in lines[3:])  # They fit.
        assert [terminal.screen.buffer[0][x].fg for x in (0, 12, 16)] == [
            "default",
            "red",
            "default",
        ]
        (terminal.job.folder / "go").touch()
        terminal.job.wait()
        lines = terminal.lines()
    assert len(lines) == 6 and all("10/10" in line for line in lines[3:])


def test_bars_of_several_rows_are_drawn_in_place(tmp_path):
    source = r"""
        sys.stdout.write("\x1b[?25l")
        for frame in range(20):
            sys.stdout.write("\r\x1b[2K\x1b[1A\x1b[2K" * (frame > 0))
            sys.stdout.write(f"outer {frame}\ninner {frame}")
            time.sleep(0.005)
        print("\x1b[?25h\n12345\b\b\bxy\x1b[K")
    """
    command = ["hvdrun", *HOSTS, "--output-filename", tmp_path, *python(source)]
    with Terminal(command) as terminal:
        terminal.job.wait()
        lines = terminal.lines()
    for rank in range(3):
        expected = [f"[{rank}]<stdout>:{text}" for text in ("outer 19", "inner 19", "12xy")]
        assert [line for line in lines if line.startswith(f"[{rank}]")] == expected
        assert (tmp_path / f"rank.{rank}/stdout").read_text().splitlines() == expected


def test_more_bars_than_rows_and_a_resized_window():
    source = """
        while not os.path.exists("go"):
            print(f"\\rwidth {os.get_terminal_size(1).columns}.", end="")
            time.sleep(0.05)
    """
    with Terminal(["hvdrun", "-np", 8, *python(source)], rows=8) as terminal:
        terminal.wait_for("(and 3 more rows")
        terminal.resize(8, 60)
        assert len(terminal.wait_for("width 48.", 5)) == 6


def test_a_prompt_shows_before_its_answer_and_ctrl_c_reaches_the_ranks():
    source = """
        try:
            rank == 1 and print("hello", input("name? "))
            await_file("never")
        except KeyboardInterrupt:
            print("interrupted")
    """
    with Terminal(["hvdrun", "-np", 2, "--stdin-rank", 1, *python(source)]) as terminal:
        terminal.wait_for("name?")
        terminal.type("hvd\n")
        assert terminal.wait_for("hello") == ["[1]<stdout>:name? hvd", "[1]<stdout>:hello hvd"]
        terminal.type("\x03")
        terminal.wait_for("[1]<stdout>:interrupted")
        assert terminal.job.wait(check=False).returncode == 130
