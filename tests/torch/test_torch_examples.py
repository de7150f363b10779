"""The examples, as users run them. They take a GPU if there is one."""

import os
import re
import signal

import pytest

from harness import fake_nvidia, fake_torch_gpu, run, start


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


@pytest.mark.gpu
def test_the_demo_learns_the_digits(checkout):
    pytest.importorskip("sklearn")
    output = run(checkout / "examples/pytorch_digits.py", timeout=300).stdout
    assert numbers(r"held-out accuracy: ([\d.]+)%", output)[0] >= 97


def run_on_the_fake_gpu(example, *arguments, counters, hosts="localhost:2"):
    """Returns the output, and the least that hvd's kernels have moved on a rank."""
    env = fake_torch_gpu.environment(counters=counters)
    output = run(example, *arguments, hosts=hosts, env=env, timeout=600).stdout
    assert "on 2 ranks (cuda)" in output
    ranks = [fake_nvidia.read_counters(counters, f"rank{rank}") for rank in range(2)]
    return output, min(each["wide_bytes"] + each["scalar_bytes"] for each in ranks)


@fake_torch_gpu.needed
@pytest.mark.parametrize(
    "epochs, accuracy", [(1, 60), pytest.param(12, 97, marks=pytest.mark.extended)]
)
def test_the_demo_learns_on_the_fake_gpu(checkout, tmp_path, epochs, accuracy):
    pytest.importorskip("sklearn")
    example = checkout / "examples/pytorch_digits.py"
    output, moved = run_on_the_fake_gpu(example, "--epochs", epochs, counters=tmp_path)
    assert numbers(r"held-out accuracy: ([\d.]+)%", output)[0] >= accuracy
    steps, weights = 23 * epochs, 10_026
    assert moved >= steps * 4 * weights


@fake_torch_gpu.needed
@pytest.mark.extended
@pytest.mark.parametrize("hosts", ["localhost:2", "localhost:1,127.0.0.1:1"])
def test_resnet50_learns_on_the_fake_gpu(checkout, tmp_path, hosts):
    pytest.importorskip("torchvision")
    example = checkout / "examples/pytorch_resnet50.py"
    small = ["--steps", 2, "--warmup-steps", 1, "--batch-size", 4, "--image-size", 32]
    output, moved = run_on_the_fake_gpu(example, *small, counters=tmp_path, hosts=hosts)
    first, last = numbers(r"loss .*: ([\d.]+)", output)
    steps, weights = 3, 25_557_032
    assert last < first and moved >= (1 + steps) * 4 * weights  # The weights are broadcast first.


@pytest.mark.gpu
@pytest.mark.extended
def test_resnet50_learns_its_batch(checkout):
    pytest.importorskip("torchvision")
    small = ["--steps", 2, "--warmup-steps", 1, "--batch-size", 4, "--image-size", 32]
    output = run(checkout / "examples/pytorch_resnet50.py", *small, timeout=300).stdout
    first, last = numbers(r"loss .*: ([\d.]+)", output)
    assert last < first and "images/s on 2 ranks" in output


@pytest.mark.gpu
@pytest.mark.extended
def test_the_elastic_example_survives_a_kill(checkout):
    pytest.importorskip("sklearn")
    example = checkout / "examples/pytorch_elastic.py"
    with start(example, hosts="localhost:1,127.0.0.1:1", flags=["--min-np", "1"]) as job:
        (pid,) = job.wait_for_output(r"rank 0 of 2 .* pid (\d+)")
        job.wait_for_output("epoch 2:")
        os.kill(int(pid), signal.SIGKILL)
        job.wait_for_output("rank 0 of 1")
        assert numbers(r"held-out accuracy: ([\d.]+)%", job.wait().stdout)[0] > 95


@pytest.mark.extended
def test_distilgpt2_learns_a_text(checkout, tmp_path):
    text = tmp_path / "a text.txt"
    text.write_text("The ring passes each slice on, and the tree adds pairs.\r\n" * 12, "utf-8-sig")
    small = ["--steps", 3, "--batch-size", 1, "--block", 16, "--output", tmp_path / "tuned"]
    output = run(checkout / "examples/pytorch_finetune_gpt2.py", text, *small, timeout=600).stdout
    before, after = numbers(r"perplexity \w+: ([\d.]+)", output)
    assert after < before / 2
    assert (tmp_path / "tuned/model.safetensors").exists()
    (tmp_path / "tuned/model.safetensors").unlink()  # It is large, and pytest keeps tmp_path.


@pytest.mark.extended
def test_distilgpt2_in_shares_loses_a_rank_and_keeps_its_loss_curve(checkout, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Each rank keeps a share, and its neighbour keeps a copy.\n" * 12)
    words = [checkout / "examples/pytorch_finetune_gpt2.py", text, "--steps", 6, "--block", 16]
    words += ["--no-dropout", "--log-every", 1, "--commit-every", 2]

    def curve(output):
        return {step: float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}

    expected = curve(run(*words, "--batch-size", 3, np=1, timeout=600).stdout)
    options = {"np": 3, "flags": ["--min-np", 2], "timeout": 600}
    with start(*words, "--batch-size", 1, "--sharded", **options) as job:
        (pid,) = job.wait_for_output(r"rank 1 has pid (\d+)")
        job.wait_for_output("step 3:")
        os.kill(int(pid), signal.SIGKILL)
        output = job.wait().stdout
    assert "training on 2 ranks" in output
    assert len(expected) == 6 and curve(output) == pytest.approx(expected, abs=1e-3)
