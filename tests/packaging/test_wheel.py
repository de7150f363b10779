"""The distribution, as a user installs it: no compiler, and any PyTorch before or after."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from harness import abi, run_command
from harness.wheels import TOOLKIT, UV

INSTALL_TIMEOUT = 1500
needs_toolkit = pytest.mark.skipif(
    not TOOLKIT.exists(), reason="needs the nvcc that ./dev installs"
)

SMOKE = """
import json, torch, horovod, horovod.torch as hvd
hvd.init()
total = hvd.allreduce(torch.tensor([hvd.rank() + 1.0]), op=hvd.Sum).item()
maps = sorted({line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if " /" in line})
reports = hvd.allgather_object([total, torch.__version__, horovod.__file__, maps])
if hvd.rank() == 0:
    json.dump(reports, open("reports.json", "w"))
"""


# Stops a program before its main(), and says what NCCL and its plug-ins would find there.
PROBE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
__attribute__((constructor)) static void Probe(void) {
  const char* symbols[] = {"ibv_open_device", "nl_socket_alloc", "hwloc_topology_init"};
  for (int i = 0; i < 3; ++i) {
    if (dlsym(RTLD_DEFAULT, symbols[i])) printf("already has %s\n", symbols[i]);
  }
  const char* names[] = {"libibverbs.so.1", "libnl-3.so.200", "libnl-route-3.so.200",
                         "libhwloc.so.15"};
  for (int i = 0; i < 4; ++i) {
    struct link_map* library = dlopen(names[i], RTLD_NOW);
    puts(library ? library->l_name : "none");
  }
  exit(0);
}
"""


class Environment:
    """A new virtual environment, used with nothing else on PATH."""

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        self.python = folder / "bin/python"
        self.bare = {"PATH": folder / "bin", "PYTHONPATH": None, "LD_LIBRARY_PATH": None}
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)

    def pip_install(self, *arguments, env=None):
        command = [sys.executable, "-m", "pip", "--python", self.python, "install", *arguments]
        # Not a watched job: a build may leave Bazel's server running.
        subprocess.run(command, env=env, check=True, timeout=INSTALL_TIMEOUT)

    def uv_install(self, *arguments):
        """For PyTorch, which takes pip minutes."""
        uv = [UV, "pip", "install", "--system-certs", "-q"]
        run_command([*uv, "--python", self.python, *arguments], timeout=INSTALL_TIMEOUT)

    def smoke(self, launcher="hvdrun", hosts="localhost:2"):
        command = [self.folder / "bin" / launcher, "-np", 2, "-H", hosts, "python", "-c", SMOKE]
        run_command(command, env=self.bare, cwd=self.folder)
        reports = json.loads((self.folder / "reports.json").read_text())
        assert [total for total, *_ in reports] == [3.0, 3.0]
        _, torch_version, package, maps = reports[0]
        assert Path(package).is_relative_to(self.folder)
        return torch_version, maps


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """hvd first, with no tools in reach, and only then a framework."""
    environment = Environment(tmp_path_factory.mktemp("venv") / "with [odd] name")
    environment.pip_install(wheel, "--no-deps", env=os.environ | {"PATH": ""})
    environment.uv_install(wheel, f"torch=={metadata.version('torch')}")
    yield environment
    shutil.rmtree(environment.folder)


@pytest.fixture(scope="module")
def first_job(installed):
    return installed.smoke("horovodrun", hosts="localhost:1,127.0.0.1:1")


@pytest.fixture(params=["staged", "wheel"])
def package(request):
    if request.param == "staged":
        return abi.PACKAGE
    (folder,) = request.getfixturevalue("installed").folder.glob("lib/*/site-packages/horovod")
    return folder


def test_the_agent_hides_none_of_the_hosts_rdma_libraries(package, tmp_path):
    (tmp_path / "probe.c").write_text(PROBE)
    run_command(["gcc", "-shared", "-fPIC", "probe.c", "-o", "probe.so"], cwd=tmp_path)
    probe = ["env", f"LD_PRELOAD={tmp_path}/probe.so"]
    in_agent = run_command([*probe, package / "bin/hvd-agent"])
    assert in_agent.output == run_command([*probe, "true"]).output
    # Nor does it need them.
    needed = run_command(["ldd", package / "bin/hvd-agent"]).stdout
    assert not re.search("libfabric|libibverbs|libnl", needed)
    assert not [*package.rglob("libfabric*")]


@needs_toolkit
def test_the_kernels_suit_every_driver_for_cuda_12(package, tmp_path):
    library = (package / "lib/libhvd_cuda.so").read_bytes()
    start = library.index(struct.pack("<IHH", 0xBA55ED50, 1, 16))  # A fat binary's header.
    fatbin = library[start : start + 16 + struct.unpack_from("<Q", library, start + 8)[0]]
    (tmp_path / "kernels").write_bytes(fatbin)

    def dump(*flags):
        return run_command([TOOLKIT / "bin/cuobjdump", *flags, "kernels"], cwd=tmp_path).stdout

    images = re.findall(r"sm_(\d+)\.(cubin|ptx)", dump("--list-elf", "--list-ptx"))
    assert {sm for sm, kind in images if kind == "cubin"} == {"75", "80", "90", "100", "120"}
    assert ("75", "ptx") in images
    assert "toolkit=128" in dump("--dump-elf", "--gpu-architecture=sm_90")
    at = 16
    for _ in images:  # Drivers before CUDA 12.4 read only LZ4, whose flag this is.
        header_bytes, image_bytes, flags = struct.unpack_from("<4xIQ24xQ", fatbin, at)
        assert flags & 0xF000 == 0x2000
        at += header_bytes + image_bytes

    # Only a GPU could show these otherwise, as lost speed.
    assert set(re.findall(r"STACK:(\d+)", dump("--dump-resource-usage"))) == {"0"}, "spills"
    for kernel in dump("--dump-ptx").split(".entry ")[1:]:
        for access in ("ld", "st"):
            wide = re.findall(rf"\b{access}\.global\S*\.(?:v4\.[ubf]32|v2\.[ubf]64)", kernel)
            assert len(wide) >= (8 if kernel.startswith("hvd_copy") else 1), kernel[:30]


def test_one_wheel_serves_every_python(wheel, checkout):
    version = re.search(r'kVersion\[\] = "(.+)"', (checkout / "proto/types.h").read_text())[1]
    assert re.fullmatch(rf"hvd-{version}-cp310-abi3-manylinux_2_\d+_\w+\.whl", wheel.name)


def test_every_python_on_this_machine_runs_a_job(wheel, tmp_path):
    listing = run_command([UV, "python", "list", "--only-installed", "--output-format=json"])
    found = [x["path"] for x in json.loads(listing.stdout)]
    found += Path.home().glob(".pyenv/versions/*/bin/python3")
    probe = "import sys; print(sys.version_info[1])"
    by_minor = {int(run_command([path, "-c", probe]).stdout): path for path in found}
    program = "from horovod.common import basics, objects as o; basics.init(); "
    program += "assert o.allgather_object(basics.rank()) == [0, 1]"
    for minor in {min(x for x in by_minor if x >= 10), max(by_minor)}:
        environment = Environment(tmp_path / str(minor), by_minor[minor])
        environment.uv_install(wheel)
        run_command(["hvdrun", "-np", 2, "python", "-c", program], env=environment.bare)


def test_the_wheel_has_headers_and_third_parties_licences(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    for name in ("include/hvd/hvd.hpp", "lib/cmake/hvd/hvdConfig.cmake", "lib/pkgconfig/hvd.pc"):
        assert f"horovod/{name}" in names
    has_nvcc = bool(shutil.which("nvcc") or shutil.which("micromamba") or TOOLKIT.exists())
    assert ("horovod/lib/libhvd_cuda.so" in names) == has_nvcc
    notices = {Path(name).name for name in names if "/third-party/" in name}
    assert {"libabsl-dev", "libgloo0", "libgrpc++-dev", "libhwloc-dev", "libssl-dev"} <= notices


def test_binaries_need_only_the_c_and_cxx_runtimes(installed):
    (package,) = installed.folder.glob("lib/*/site-packages/horovod")
    # The worker for oneCCL runs only where the user has installed that.
    binaries = [x for x in package.glob("bin/*") if x.name != "hvd-oneccl"]
    binaries += package.rglob("*.so*")
    found = re.findall(r"(\S+) => (.*?)(?: \(0x.*)?$", run_command(["ldd", *binaries]).stdout, re.M)
    outside = {name.partition(".")[0] for name, path in found if not path.startswith(str(package))}
    assert outside <= {"libc", "libdl", "libm", "libpthread", "libstdc++", "libgcc_s"}


def test_installs_before_the_newest_pytorch_without_a_compiler(first_job):
    assert first_job[0].startswith(metadata.version("torch"))


def test_a_training_process_loads_no_communication_library_of_ours(first_job):
    _, maps = first_job
    ours = [path for path in maps if "/horovod/" in path]
    names = {Path(path).name for path in ours if "/libabsl_" not in path}
    assert names == {"libhvd.so", "libhvd_compat.so", "_native.abi3.so"}
    # PyTorch brings its own NCCL.
    others = [Path(path).name for path in maps if "/nvidia/" not in path and "/torch/" not in path]
    assert not [name for name in others if re.match("lib(mpi|grpc|gloo|nccl|protobuf)", name)]
    for path in ours:  # No such library is linked in statically either.
        assert not re.search(rb"grpc_|N4gloo|ncclComm|MPI_Init", Path(path).read_bytes())


@pytest.mark.extended
def test_pytorch_can_change_without_reinstalling(installed, first_job):
    major, minor = first_job[0].split(".")[:2]
    installed.uv_install(f"torch<{major}.{minor}")
    older, _ = installed.smoke()
    assert older.split(".")[:2] != [major, minor]


def test_libraries_can_ask_for_horovods_version_and_pip_sees_no_such_package(installed):
    ask = "from importlib.metadata import version; print(version('horovod'))"
    assert run_command([installed.python, "-c", ask], env=installed.bare).stdout == "0.28.1\n"
    pip = [sys.executable, "-m", "pip", "--python", installed.python]
    frozen = run_command([*pip, "list", "--format=freeze"], env=installed.bare).stdout
    assert "hvd==" in frozen and "horovod" not in frozen
    removal = run_command([*pip, "uninstall", "-y", "horovod"], env=installed.bare)
    assert "not installed" in removal.stderr


def test_the_commands_work_in_a_bare_environment(installed):
    build = run_command(["hvdrun", "--check-build"], env=installed.bare).stdout
    assert "[X] PyTorch" in build and "[ ] TensorFlow\n" in build
    run_command(["hvdctl", "doctor"], env=installed.bare)


@pytest.mark.extended
def test_pip_installs_from_git_where_cuda_is_too_old(repository, tmp_path):
    environment = Environment(tmp_path / "venv")
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.2, V12.2.140'\n")
    nvcc.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    environment.pip_install("--no-deps", f"git+{repository.as_uri()}", env=env)
    assert not list(environment.folder.rglob("libhvd_cuda.so"))
    command = [environment.folder / "bin/hvdrun", "-np", 2, "/usr/bin/printenv", "HOROVOD_RANK"]
    lines = run_command(command, env=environment.bare).stdout.splitlines()
    assert sorted(lines) == ["[0]<stdout>:0", "[1]<stdout>:1"]
