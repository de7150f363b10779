"""The examples, as their first lines say to run them."""

import re
import shlex
import shutil

import numpy as np
import pytest
from adapters import MXNET_PATH

import horovod
from harness import run, run_command


def accuracy(result):
    (percent,) = re.findall(r"held-out accuracy: ([\d.]+)%", result.stdout)
    return float(percent)


@pytest.mark.extended
@pytest.mark.parametrize(
    "framework", ["tensorflow", "keras", "jax", pytest.param("mxnet", marks=pytest.mark.mxnet)]
)
def test_python_examples_learn_the_digits(checkout, framework):
    env = {"PYTHONPATH": MXNET_PATH} if framework == "mxnet" else {"KERAS_BACKEND": "jax"}
    if framework == "tensorflow":
        env["KERAS_BACKEND"] = "tensorflow"
    assert accuracy(run(checkout / f"examples/{framework}_digits.py", env=env, timeout=300)) >= 95


def test_the_cpp_example_builds_outside_the_checkout(checkout, tmp_path):
    from sklearn.datasets import load_digits

    source = shutil.copytree(checkout / "examples/cpp", tmp_path / "example")
    package = tmp_path / "an installed package"
    for folder in ("bin", "include", "lib"):
        shutil.copytree(f"{horovod.__path__[0]}/{folder}", package / folder)
    run_command(["cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={package}"], cwd=source)
    run_command(["cmake", "--build", "build"], cwd=source)
    np.savetxt(source / "digits.txt", np.column_stack(load_digits(return_X_y=True)), "%d")
    assert (
        accuracy(run_command(["hvdrun", "-np", 2, "build/digits", "digits.txt"], cwd=source)) > 93
    )


@pytest.mark.parametrize(
    ("language", "compiler", "ending"),
    [
        ("c", ["gcc", "-std=c99", "-xc"], "return values[3] != 8;"),
        ("cpp", ["g++", "-std=c++20", "-xc++"], "return rows.shape()[0] != 20 || rows[0] != 1;"),
    ],
)
def test_the_pages_programs_run(checkout, tmp_path, language, compiler, ending):
    (body,) = re.findall(f"```{language}\n(.*?)```", (checkout / "docs/cpp.md").read_text(), re.S)
    header = {"c": "hvd.h", "cpp": "hvd.hpp"}[language]
    program = f"#include <stdio.h>\n#include <hvd/{header}>\nint main(void) {{ {body} {ending} }}"
    (tmp_path / "source").write_text(program)
    env = {"PKG_CONFIG_PATH": f"{horovod.__path__[0]}/lib/pkgconfig"}
    flags = run_command(["pkg-config", "--cflags", "--libs", "hvd"], env=env).stdout
    run_command([*compiler, "-Wall", "-Werror", "source", *shlex.split(flags)], cwd=tmp_path)
    run_command(["hvdrun", "-np", 2, tmp_path / "a.out"])
