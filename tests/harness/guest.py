"""An emulated machine with a Soft-RoCE device, since most kernels that run tests have none.

It boots Debian's kernel in QEMU, with no network card, and sees this machine's programs and the
checkout read-only. It shows that verbs work, not how fast. It needs no root.
"""

import fnmatch
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness.job import TESTS, Result, environment, run_command

QEMU = "qemu-system-x86_64"
# What the guest needs of this machine: the [extended] packages of tools/debian-packages.txt.
AVAILABLE = (
    platform.machine() == "x86_64"
    and all(map(shutil.which, [QEMU, "busybox", "apt-get"]))
    and Path("/etc/libibverbs.d/rxe.driver").exists()
)
ADDRESS = "10.78.0.1"
DEVICE = "rxe0"

MODULES = "virtio_pci 9pnet_virtio 9p veth crc32_generic rdma_rxe rdma_ucm"
# They and what they need, as patterns of paths in the kernel's package.
MODULE_FILES = [
    *["drivers/virtio/*", "net/9p/*", "fs/9p/*", "fs/netfs/*", "fs/fscache/*"],
    *["drivers/infiniband/core/*", "drivers/infiniband/sw/rxe/*", "fs/configfs/*"],
    *["drivers/net/veth.ko", "net/ipv?/*udp_tunnel.ko", "crypto/crc32_generic.ko"],
]

# The host's /usr hides the modules, so they are loaded first.
INIT = """#!/busybox sh
b=/busybox
$b mkdir -p /proc /sys /dev /tmp /run
$b mount -t proc none /proc; $b mount -t sysfs none /sys; $b mount -t devtmpfs none /dev
$b mkdir /dev/shm; $b ln -s /proc/self/fd /dev/fd
$b depmod; $b modprobe -a {modules}
n=0
for folder in {folders}; do
  $b mkdir -p "$folder"
  $b mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose "folder$n" "$folder"
  n=$((n + 1))
done
$b rm -r /lib
for name in bin sbin lib lib64; do $b ln -s usr/$name /$name; done
cd /tmp; /bin/bash /script; echo "guest: the script ended with $?"
$b poweroff -f
"""
SET_UP = f"""export PATH=/usr/sbin:/usr/bin
set -e
hostname localhost
ip link set lo up
ip link add v0 up type veth peer name v1; ip link set v1 up; ip address add {ADDRESS}/24 dev v0
rdma link add {DEVICE} type rxe netdev v0
ulimit -l unlimited
set +e
"""


def _fetch_kernel(destination):
    """Unpacks the kernel and the few modules, without installing the package."""
    listing = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True)
    package = re.search(r"Depends: (linux-image-\S+)", listing)[1]
    wanted = ["./boot/vmlinuz-*", *(f"./lib/modules/*/kernel/{each}" for each in MODULE_FILES)]
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
        unpack = ["dpkg-deb", "--fsys-tarfile", *Path(folder).glob("*.deb")]
        with (
            subprocess.Popen(unpack, stdout=subprocess.PIPE) as dpkg,
            tarfile.open(fileobj=dpkg.stdout, mode="r|") as archive,
        ):
            for member in archive:
                if member.isfile() and any(fnmatch.fnmatch(member.name, it) for it in wanted):
                    path = Path(folder, "kernel", member.name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(archive.extractfile(member).read())
        Path(folder, "kernel").rename(destination)


def _outermost(paths):
    folders = {Path(path).resolve() for path in paths if path and Path(path).is_dir()}
    return sorted(it for it in folders if not folders.intersection(it.parents))


def run(script, *, env=None, folders=(), timeout=600):
    """Runs a bash script in the guest, which also sees `folders`. The output is all in stdout."""
    kernel = Path.home() / ".cache/hvd/guest-kernel"
    if not kernel.exists():
        _fetch_kernel(kernel)
    python = [sys.prefix, sys.base_prefix, *sys.path]
    shared = _outermost(["/usr", "/etc", TESTS.parent, *python, *folders])
    variables = {name: environment()[name] for name in ("PATH", "PYTHONPATH")} | (env or {})
    exports = [f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items()]
    with tempfile.TemporaryDirectory(prefix="hvd-guest-") as folder:
        root = Path(folder, "root")
        shutil.copytree(kernel / "lib", root / "lib")
        shutil.copy(shutil.which("busybox"), root)
        (root / "script").write_text("".join([SET_UP, *exports, script]))
        init = INIT.format(modules=MODULES, folders=shlex.join(map(str, shared)))
        (root / "init").write_text(init)
        (root / "init").chmod(0o755)
        pack = "find . | busybox cpio -o -H newc >../initrd"
        subprocess.run(pack, shell=True, cwd=root, check=True, stderr=subprocess.DEVNULL)
        command = [QEMU, "-accel", "tcg", "-cpu", "max", "-m", "3G", "-no-reboot"]
        command += ["-smp", min(4, len(os.sched_getaffinity(0))), "-nic", "none"]
        command += ["-display", "none", "-monitor", "none", "-serial", "stdio"]
        command += ["-kernel", *kernel.glob("boot/vmlinuz-*"), "-initrd", f"{folder}/initrd"]
        command += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off"]
        for number, path in enumerate(shared):
            options = f"mount_tag=folder{number},security_model=none,readonly=on,multidevs=remap"
            command += ["-virtfs", f"local,path={path},{options}"]
        result = run_command(command, timeout=timeout)
    output = result.stdout.replace("\r", "")
    ended = re.search(r"guest: the script ended with (\d+)", output)
    assert ended, f"the guest has crashed:\n{output}"
    return Result(int(ended[1]), output, "", result.seconds, [])
