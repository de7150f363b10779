"""--state-dir: what outlasts a job, and what is refused."""

import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from counting import PROGRAM, TWO_HOSTS, finish, first_steps, last_commit, pid_of, weights_at

from harness import Cluster, run, run_command, start, start_command, wait_until
from horovod.common.durable import commits

STORED = Path(__file__).with_name("stored_state")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "it's a $state, 100% café"


def flags(folder, interval=0):
    return ["--state-dir", folder, "--state-interval", interval]


def train_to(step, folder, env=None, **options):
    return run(PROGRAM, flags=flags(folder), env={"LAST_STEP": step, **(env or {})}, **options)


def complete(folder):
    """Newest first."""
    return list(commits.Commits(folder).complete().values()) if folder.exists() else []


def step_in(place):
    return int(commits.read(place).tensors["weights/a"].data.view(np.float32)[0])


@pytest.fixture(scope="module")
def two_commits(tmp_path_factory):
    """Of the steps 2 and 1, each written by two ranks."""
    folder = tmp_path_factory.mktemp("state")
    for step in 1, 2:
        train_to(step, folder)
    assert [*map(step_in, complete(folder))] == [2, 1]
    return folder


def test_the_same_command_resumes_at_any_size(folder):
    for size, first, last in (3, 0, 4), (1, 4, 8), (2, 8, 12), (2, 12, 12):
        result = train_to(last, folder, np=size)
        assert first_steps(result.stdout) == [first]
        assert ("resuming from commit" in result.stderr) == (first > 0)
    assert sorted(os.listdir(folder)) == ["claims", *sorted(it.name for it in complete(folder))]
    assert len(complete(folder)) == 2 and not os.listdir(folder / "claims")


def test_each_rank_writes_a_share_that_other_tools_can_check_and_read(two_commits):
    place = complete(two_commits)[0]
    manifest = json.loads((place / "manifest.json").read_text())
    assert set(manifest["tensors"].values()) == {"rank-0.safetensors", "rank-1.safetensors"}
    for name, entry in manifest["files"].items():
        assert hashlib.sha256((place / name).read_bytes()).hexdigest() == entry["sha256"]
    for name, expected in weights_at(2).items():
        file = safetensors.numpy.load_file(place / manifest["tensors"][f"weights/{name}"])
        assert np.array_equal(file[f"weights/{name}"], expected)


def test_a_commit_is_rank_0s_even_where_the_ranks_differ(folder):
    # The same numbers in another order.
    differ = "if hvd.rank(): state.weights = {k: v[::-1].copy() for k, v in state.weights.items()}"
    train_to(1, folder, {"IN_STEP": differ}, np=3)
    assert first_steps(train_to(1, folder).stdout) == [1]


def test_a_folder_of_the_first_version_still_opens(folder):
    shutil.copytree(STORED, folder)
    assert first_steps(train_to(3, folder, {"ELEMENTS": 4}).stdout) == [2]


@pytest.mark.parametrize("victim", ["hvdrun", "all"])
def test_a_kill_at_any_moment_loses_no_complete_commit(folder, victim):
    chance, durable = random.Random(0), 0
    for _ in range(3):
        with start(PROGRAM, flags=flags(folder), env={"ELEMENTS": 300_000}) as job:
            job.wait_for_output("committed", chance.randrange(3, 12))
            wait_until(lambda: complete(folder), "a commit")
            assert first_steps(job.stdout)[0] >= durable
            for pid in job.pids() if victim == "all" else [job.pid]:
                os.kill(pid, signal.SIGKILL)
            wait_until(lambda job=job: not job.pids(), "the job to end")
        durable = step_in(complete(folder)[0])
    assert durable > 3


def test_all_ranks_die_and_the_job_goes_on_from_the_folder(folder):
    with start(PROGRAM, flags=[*flags(folder), "--max-restarts", 1]) as job:
        pids = pid_of(job, 0, 2), pid_of(job, 1, 2)
        wait_until(lambda: complete(folder), "a commit")
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        pid_of(job, 0, 2, count=2)
        result = finish(job)
    assert "starting all ranks again" in result.stderr and first_steps(result.stdout)[1] > 0


@pytest.mark.parametrize("more", [[], ["--min-np", 1]], ids=["static", "elastic"])
@pytest.mark.parametrize("target", ["hvdrun", "ranks"])
def test_sigterm_makes_the_last_commit_durable(folder, more, target):
    with start(PROGRAM, flags=[*flags(folder, interval=1000), *more]) as job:
        pids = [job.pid] if target == "hvdrun" else [pid_of(job, 0, 2), pid_of(job, 1, 2)]
        job.wait_for_output("committed 9")
        assert [*map(step_in, wait_until(lambda: complete(folder), "a commit"))] == [1]
        for pid in pids:
            os.kill(pid, signal.SIGTERM)
        result = job.wait(check=False)
    assert result.returncode != 0 and step_in(complete(folder)[0]) >= last_commit(result.stdout)


def test_a_variable_does_the_same_without_hvdrun(folder):
    env = {"HVD_STATE_DIR": folder, "HVD_STATE_INTERVAL": 1000}
    with start_command([sys.executable, PROGRAM], env=env) as job:
        job.wait_for_output("committed 5")
        job.send_signal(signal.SIGTERM)
        stopped = job.wait(check=False)
    assert stopped.returncode == -signal.SIGTERM
    resumed = run_command([sys.executable, PROGRAM], env=env | {"LAST_STEP": 0})
    assert first_steps(resumed.stdout)[0] >= last_commit(stopped.stdout)


def test_a_job_that_fails_leaves_its_last_commit(folder):
    env = {"IN_STEP": "assert state.step < 7 or hvd.rank() == 0"}
    assert run(PROGRAM, flags=flags(folder, 1000), env=env, check=False).returncode == 1
    assert step_in(complete(folder)[0]) == 6


def spoil(path, how, chance):
    data = bytearray(path.read_bytes())
    if how == "flip":
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data[: chance.randrange(len(data))] if how == "cut" else data)


def test_no_cut_and_no_flipped_bit_goes_unnoticed(two_commits, folder):
    shutil.copytree(two_commits, folder)
    newest, chance = complete(folder)[0], random.Random(0)
    sound = commits.read(newest)
    for path in newest.iterdir():
        original = path.read_bytes()
        for how in ["cut", "flip"] * 150:
            spoil(path, how, chance)
            commit, damage = commits.Commits(folder).read_newest()
            # JSON has other ways to write the same, such as a tab for a space.
            is_harmless = path.name == "manifest.json" and commit.manifest == sound.manifest
            assert is_harmless or (list(damage) == [newest] and commit.values != sound.values)
            path.write_bytes(original)


def test_a_damaged_commit_is_set_aside_for_the_one_before(two_commits, folder):
    shutil.copytree(two_commits, folder)
    spoil(complete(folder)[0] / "rank-1.safetensors", "flip", random.Random(0))
    result = train_to(3, folder)
    assert first_steps(result.stdout) == [1] and len([*folder.glob("damaged-*")]) == 1
    assert "is damaged: its rank-1.safetensors does not match its checksum" in result.stderr


def test_a_folder_with_only_damaged_commits_is_refused_and_left_alone(two_commits, folder):
    shutil.copytree(two_commits, folder)
    before = complete(folder)
    (before[0] / "values.pickle").unlink()
    spoil(before[1] / "manifest.json", "cut", random.Random(0))
    result = train_to(3, folder, check=False)
    assert (
        "no commit can be resumed from" in result.stderr
        and "values.pickle is missing" in result.stderr
    )
    assert not first_steps(result.stdout) and complete(folder) == before


def test_a_later_version_is_refused(two_commits, folder):
    shutil.copytree(two_commits, folder)
    store = commits.Commits(folder)
    store.finish(store.begin(99), 99, {"version": commits.VERSION + 1})
    assert "upgrade hvd" in train_to(3, folder, check=False).stderr


def test_another_programs_state_is_refused_by_name(two_commits):
    program = """
        from horovod.common import basics, elastic, objects
        basics.init()
        state = elastic.ObjectState(objects.broadcast_object, basics.rank, step=0, loss=0)
        elastic.run(print)(state)
    """
    result = run(program, flags=flags(two_commits), check=False)
    assert "holds another model's state: loss is absent there" in result.stderr


def test_another_jobs_live_folder_is_refused_by_name(folder):
    with start(PROGRAM, flags=flags(folder, 1)) as job:
        pids = pid_of(job, 0, 2), pid_of(job, 1, 2)
        stderr = train_to(1, folder, check=False).stderr
        assert "is in use by job hvdrun-" in stderr
        assert any(f"process {pid} on host localhost" in stderr for pid in pids)
        assert "warning" not in finish(job).stderr


def test_a_folder_that_can_not_be_made_is_an_error_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    result = train_to(1, tmp_path / "file/state", check=False)
    assert "can't be used" in result.stderr and not first_steps(result.stdout)


def test_a_state_that_hides_its_values_is_refused(folder):
    program = """
        from horovod.common import basics, elastic, objects
        class Own(elastic.ObjectState):
            def restore(self): pass
        basics.init()
        elastic.run(print)(Own(objects.broadcast_object, basics.rank))
    """
    assert "can't hold a Own" in run(program, flags=flags(folder), check=False).stderr


def test_a_program_without_commits_is_warned(folder):
    assert "state folder was not used" in run("pass", flags=flags(folder)).stderr


def test_a_state_that_is_not_finite_replaces_no_commit(folder):
    train_to(2, folder)
    result = train_to(9, folder, {"IN_STEP": "state.weights['bb'][7] = np.inf"})
    assert result.stderr.count("keeps its earlier ones: weights/bb is not finite") == 1
    assert step_in(complete(folder)[0]) == 2


def test_a_mask_that_comes_later_stops_no_commit(folder):
    train_to(3, folder, {"IN_STEP": "state.weights['mask'] = np.full(2, -np.inf)"})
    assert step_in(complete(folder)[0]) == 3


def test_a_save_of_the_programs_own_counts_and_one_that_is_interrupted_does_not(folder):
    program = """
        import copy, numpy as np
        from horovod.common import basics, elastic, objects
        class Own(elastic.ObjectState):
            def save(self):
                self._saved_state["weights"]["a"][:] = self.step
                assert self.step < 3
                self._saved_state["step"] = self.step
        @elastic.run
        def train(state):
            assert copy.deepcopy(state).step == state.step
            for state.step in range(state.step + 1, state.step + 3):
                state.commit()
        basics.init()
        weights = {"a": np.zeros(1, np.float32)}
        train(Own(objects.broadcast_object, basics.rank, step=0, weights=weights))
    """
    for returncode in 0, 1:
        assert run(program, np=1, flags=flags(folder, 1000), check=False).returncode == returncode
        assert step_in(complete(folder)[0]) == 2


def test_the_scripts_own_classes_and_second_state_resume(folder, tmp_path):
    program = """
        import enum, numpy as np
        from horovod.common import basics, elastic, objects
        class Phase(enum.Enum):
            WARM, HOT = 1, 2
        @elastic.run
        def train(state):
            is_hot = state.phase is Phase.HOT
            print("found", is_hot, state.count, state.mask[0], hasattr(state, "gone"))
            state.phase, state.count = Phase.HOT, state.count + 1
            vars(state).pop("gone", None)
            state.commit()
        basics.init()
        for count in 10, 20:
            values = dict(phase=Phase.WARM, count=count, mask=np.full(2, -np.inf), gone=0)
            train(elastic.ObjectState(objects.broadcast_object, basics.rank, **values))
    """
    run(program, np=1, flags=flags(folder))
    stdout = run(program, np=1, flags=flags(folder)).stdout
    assert "found True 11 -inf False" in stdout and "found True 21 -inf False" in stdout
    exported = run_command(["hvdctl", "export-state", folder, tmp_path / "out.npz"])
    assert "phase needs a class that only the training script has" in exported.stderr


@pytest.mark.root
def test_a_full_disk_costs_no_commit_and_stops_no_training(tmp_path):
    script = f"""
        mount -t tmpfs -o size=2m none {tmp_path}
        export HVD_STATE_DIR={tmp_path} HVD_STATE_INTERVAL=0
        train() {{ LAST_STEP=$1 hvdrun -np 2 python {PROGRAM}; }}
        train 1
        head -c 2M /dev/zero >{tmp_path}/filler || true
        train 20
        rm {tmp_path}/filler
        train 2
        ls {tmp_path} {tmp_path}/claims
    """
    result = run_command(["unshare", "--mount", "sh", "-ec", script])
    assert first_steps(result.stdout) == [0, 1, 1] and last_commit(result.stdout) == 20
    assert result.stderr.count("keeps its earlier ones") == 1 and "No space" in result.stderr
    assert result.stdout.count("commit-") == 2


@pytest.mark.root
def test_hosts_that_share_no_file_system_each_keep_a_whole_commit(folder):
    folder.mkdir()
    with Cluster(3) as cluster:
        for host in cluster.hosts:
            subprocess.run([*host.enter, "mount", "-t", "tmpfs", "none", folder], check=True)
        cluster.run(PROGRAM, hosts="node1:2,node2:2", flags=flags(folder), env={"LAST_STEP": 3})
        # The first host is gone, and rank 0 has an empty folder.
        result = cluster.run(
            PROGRAM, hosts="node3:1,node2:1", flags=flags(folder), env={"LAST_STEP": 4}
        )
    assert first_steps(result.stdout) == [3] and "on the host of rank 1" in result.stderr


def test_a_new_leader_goes_on_writing(folder):
    with start(PROGRAM, hosts=TWO_HOSTS, flags=[*flags(folder), "--min-np", 1]) as job:
        job.wait_for_output("committed 3")
        os.kill(pid_of(job, 0, 2), signal.SIGKILL)
        pid_of(job, 0, 1)
        result = finish(job)
    assert step_in(complete(folder)[0]) >= last_commit(result.stdout)
    assert "warning" not in result.stderr and not os.listdir(folder / "claims")


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_commit_is_exported(two_commits, tmp_path, suffix):
    file = tmp_path / f"weights{suffix}"
    run_command(["hvdctl", "export-state", two_commits, file, "--only", "weights"])
    arrays = np.load(file) if suffix == ".npz" else safetensors.numpy.load_file(file)
    assert sorted(arrays) == ["a", "bb", "ccc"]
    assert all(np.array_equal(arrays[name], it) for name, it in weights_at(2).items())


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["{state}", "x.txt"], "must end in"),
        (["{state}", "x.npz", "--only", "model"], "has no model, but step, weights"),
        (["{state}", "missing/x.npz"], "No such file"),
        (["missing", "x.npz"], "No such file"),
        ([".", "x.npz"], "holds no sound commit"),
    ],
)
def test_an_export_that_can_not_work_says_why(two_commits, words, complaint):
    words = [word.format(state=two_commits) for word in words]
    result = run_command(["hvdctl", "export-state", *words], check=False)
    assert result.returncode and complaint in result.stderr and "Traceback" not in result.stderr
