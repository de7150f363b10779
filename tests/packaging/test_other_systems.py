"""The wheel on old systems and on AArch64, and the build on new systems."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import run_command, smoke, systems, wheels

needs_conda = pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
needs_bootstrap = pytest.mark.skipif(not systems.AVAILABLE, reason="needs QEMU and mmdebstrap")

HOSTS = "localhost:2,127.0.0.1:1"
# Sums that take every way between hosts, a timeline, and a failure that names its signal.
JOB = """
hvd.init()
assert total("large", 1 << 20) == 6
report()
print("libraries", *{it.split("/")[-1].strip() for it in open("/proc/self/maps") if "/" in it})
total("last")
if hvd.rank() == 2:
    os.kill(os.getpid(), 9)
total("never")
"""


def job_words(python):
    flags = ["-H", HOSTS, "--timeline-filename", "/tmp/timeline.json"]
    return ["hvdrun", *flags, *smoke.command(JOB, python)]


def check_job(output, times=1):
    assert smoke.seen("".join(re.findall(r"<stdout>:.*\n", output))) == sorted(
        smoke.expected(2, 1) * times
    ), output
    assert output.count("job failed: rank 2 on host 127.0.0.1 was killed by SIGKILL") == times


def audited_tag(wheel):
    shown = run_command([sys.executable, "-m", "auditwheel", "show", wheel]).stdout
    return re.search(
        r'consistent with the following platform tag: "(\w+)"', " ".join(shown.split())
    )[1]


def conda(name, *packages):
    """An environment that is only copied from, or whose programs find their own files."""
    create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge"]
    return (
        systems.cached(
            name,
            packages,
            lambda it: subprocess.run([*create, "-p", it / "env", *packages], check=True),
        )
        / "env"
    )


def gcc_8():
    return conda("gcc", "libstdcxx-ng=8.5", "libgcc-ng=8.5") / "lib"


def test_auditwheel_agrees_with_the_tag(wheel):
    assert wheel.name.endswith(f"-{audited_tag(wheel)}.whl")
    assert "manylinux_2_28" in wheel.name


@pytest.fixture(scope="module")
def enterprise_linux_8(wheel, tmp_path_factory):
    """A root folder with RHEL 8's glibc, GCC 8's libstdc++, Python and the wheel."""
    root = tmp_path_factory.mktemp("el8")
    glibc = conda("glibc", "sysroot_linux-64=2.28") / "x86_64-conda-linux-gnu/sysroot/lib64"
    gcc = gcc_8()
    (root / "lib64").mkdir()
    for path in [*glibc.glob("*.so.*"), gcc / "libstdc++.so.6", gcc / "libgcc_s.so.1"]:
        shutil.copy(path, root / "lib64")
    (root / "etc").mkdir()
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "tmp").mkdir()
    # Without conda's own C++ libraries, which its Python would find first.
    python = conda("python", "python=3.11")
    ignored = shutil.ignore_patterns("libstdc++*", "libgcc_s*", "include", "share")
    shutil.copytree(python, root / "python", symlinks=True, ignore=ignored)
    wheels.unpack(wheel, root / "site")
    yield root
    shutil.rmtree(root)


def run_in(root, words, **env):
    variables = {"PYTHONPATH": "/site", "TMPDIR": "/tmp", "LD_BIND_NOW": 1, **env}
    return run_command([*systems.enter(root), *words], env=variables, check=False)


@needs_conda
@pytest.mark.root
@pytest.mark.parametrize("transport", ["tcp", "gloo"])
def test_a_job_runs_on_glibc_2_28(enterprise_linux_8, transport):
    hvdrun, *words = job_words("/python/bin/python")
    result = run_in(enterprise_linux_8, [f"/site/bin/{hvdrun}", *words], HVD_TRANSPORT=transport)
    check_job(result.output)
    assert "libhvd_compat.so" in result.stdout
    assert json.loads((enterprise_linux_8 / "tmp/timeline.json").read_text())


@needs_conda
@pytest.mark.root
def test_every_import_resolves_on_glibc_2_28(enterprise_linux_8):
    root = enterprise_linux_8
    assert run_in(root, ["/lib64/libc.so.6"]).stdout.splitlines()[0].endswith("version 2.28.")
    package = root / "site/horovod"
    for path in [*package.glob("bin/*"), *package.rglob("*.so*")]:
        # As `ldd -r` does.
        trace = "import os, sys; os.execve(sys.argv[1], sys.argv[1:], dict(LD_WARN='1', "
        trace += "LD_BIND_NOW='1', LD_TRACE_LOADED_OBJECTS='1'))"
        loader = ["/lib64/ld-linux-x86-64.so.2", f"/{path.relative_to(root)}"]
        output = run_in(root, ["/python/bin/python", "-ISc", trace, *loader]).output
        assert re.search("linux-vdso|statically linked", output), output
        assert "libc.so.6" not in output or "libc.so.6 => /lib64" in output, output
        assert "not found" not in output, output
        undefined = re.findall(r"undefined symbol: (\w+)", output)
        # Python and the user's oneCCL provide these.
        assert not [name for name in undefined if not re.match("_?Py|_ZNK?3ccl", name)], path


@needs_conda
def test_a_job_runs_under_a_conda_environments_library_path(wheel, tmp_path):
    # The libstdc++ is older than the build's, and the others are namesakes of bundled libraries.
    folders = [gcc_8(), conda("libraries", "libabseil", "libudev1", "openssl") / "lib"]
    wheels.unpack(wheel, tmp_path)
    env = {"LD_LIBRARY_PATH": ":".join(map(str, folders)), "PYTHONPATH": tmp_path}
    hvdrun, *words = job_words(sys.executable)
    words[3] = tmp_path / "timeline.json"
    result = run_command([tmp_path / "bin" / hvdrun, *words], env=env, check=False)
    check_job(result.output)
    assert "libstdc++.so.6.0.25" in result.stdout


AARCH64_TESTS = [
    "//tests/backends/algorithms:algorithms_test",
    "//tests/backends/compression:compressor_test",
    "//tests/backends/gloo:gloo_test",
    "//tests/backends/tcp:tcp_test",
    "//tests/window:transfers_test",
    "//tests/window:window_test",
    "//tests/window/reduce:kernels_test",
]
AARCH64_INIT = """#!/bin/busybox sh
export PATH=/site/bin:/usr/bin:/bin PYTHONPATH=/site HVD_SILENCE_TIMEOUT_SECONDS=60
busybox mount -t proc none /proc; busybox mount -t sysfs none /sys
busybox mount -t devtmpfs none /dev; busybox ip link set lo up
busybox uname -m
for transport in tcp gloo; do HVD_TRANSPORT=$transport python3 /job.py; done
for test in /tests/*; do echo "$test"; "$test"; done
busybox poweroff -f
"""


@pytest.fixture(scope="module")
def aarch64_wheel(repository):
    return wheels.build(repository, "--aarch64")


def make_aarch64_system(folder):
    packages = ["busybox-static", "libstdc++6", "python3", "libgloo0", "linux-image-cloud-arm64"]
    systems.bootstrap(folder / "root", packages, "--architectures=arm64", variant="extract")
    next(folder.glob("root/boot/vmlinuz-*")).rename(folder / "kernel")
    for unused in ("dev", "lib/modules", "usr/share"):
        shutil.rmtree(folder / "root" / unused)


@needs_bootstrap
@pytest.mark.root
@pytest.mark.extended
def test_aarch64_passes_the_conformance_tests_and_runs_a_job(aarch64_wheel, repository, tmp_path):
    assert audited_tag(aarch64_wheel) == "manylinux_2_28_aarch64"
    system, root = systems.cached("aarch64", 1, make_aarch64_system), tmp_path / "root"
    shutil.copytree(system / "root", root, symlinks=True)
    wheels.unpack(aarch64_wheel, root / "site", "--python-platform=aarch64-manylinux_2_28")
    build = [sys.executable, repository / "tools/machines.py", "aarch64", *AARCH64_TESTS]
    for name in ("tests", "proc", "sys", "dev", "tmp"):
        (root / name).mkdir(exist_ok=True)
    for path in subprocess.check_output(build, text=True).splitlines():
        shutil.copy(path, root / "tests")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "job.py").write_text(f"import os; os.execvp('hvdrun', {job_words('python3')!r})")
    (root / "init").write_text(AARCH64_INIT)
    (root / "init").chmod(0o755)
    pack = "find . | busybox cpio -o -H newc >../initrd"
    subprocess.run(pack, shell=True, cwd=root, check=True, stderr=subprocess.DEVNULL)
    command = ["qemu-system-aarch64", "-machine", "virt", "-cpu", "neoverse-n1", "-smp", 2]
    command += ["-m", "4G", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
    command += ["-kernel", system / "kernel", "-initrd", tmp_path / "initrd"]
    output = run_command([*command, "-append", "quiet panic=-1"], timeout=3000).stdout
    print(output)
    assert "aarch64" in output
    check_job(output, times=2)
    assert output.count("All tests passed") == len(AARCH64_TESTS)


def run_dev_in(root, *words):
    """Runs ./dev in a bare system, which gets this machine's way to the package registries."""
    wheels.clone(root / "source")
    shutil.copy(shutil.which("micromamba"), root / "usr/local/bin")
    settings = [
        "/etc/hosts",
        "/etc/resolv.conf",
        "/etc/pip.conf",
        "/usr/local/share/ca-certificates",
    ]
    copied = [path for path in settings if Path(path).exists()]
    subprocess.run(["cp", "-rL", "--parents", "--remove-destination", *copied, root], check=True)
    # Downloads and compilations that have been done before are not done again.
    caches = {f"root/.cache/{it}": Path.home() / ".cache" / it for it in ("uv", "hvd/bazel")}
    enter = systems.enter(root, binds=caches, network=True)
    env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "TMPDIR": "/tmp"}
    env |= dict.fromkeys(["PYTHONPATH", "CCL_ROOT", "JAVA_HOME", "VIRTUAL_ENV"])
    # Bazel's server leaves orphans, so process 1 must be a shell.
    shell = ["sh", "-c", '"$@"; exit', "sh"]
    try:
        return run_command([*enter, *shell, "/source/dev", *words], env=env, timeout=3000)
    finally:
        shutil.rmtree(root / "source/.venv", ignore_errors=True)


@needs_conda
@needs_bootstrap
@pytest.mark.root
@pytest.mark.extended
def test_the_dockerfiles_build_step_works_in_a_bare_debian(checkout, tmp_path):
    assert "RUN /source/dev wheel /wheel\n" in (checkout / "deploy/Dockerfile").read_text()
    systems.bootstrap(tmp_path, ["apt"], variant="minbase")
    run_dev_in(tmp_path, "wheel", "/wheel")
    [wheel] = tmp_path.glob("wheel/*.whl")
    assert audited_tag(wheel) == "manylinux_2_28_x86_64"


@needs_conda
@needs_bootstrap
@pytest.mark.root
@pytest.mark.extended
def test_the_demo_works_on_ubuntu_24_04(tmp_path):
    systems.bootstrap(tmp_path, ["apt"], suite="noble", variant="minbase")
    output = run_dev_in(tmp_path, "demo").stdout
    assert float(re.findall(r"accuracy\D*([\d.]+)", output)[-1]) >= 97
