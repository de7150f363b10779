"""Whole systems, bootstrapped from their distributions' packages. They need root."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness.job import Result, run_command

CACHE = Path.home() / ".cache/hvd/systems"
UBUNTU = "deb [trusted=yes] http://archive.ubuntu.com/ubuntu {} main universe"
AVAILABLE = platform.machine() == "x86_64" and all(
    map(shutil.which, ["mmdebstrap", "mke2fs", "qemu-system-x86_64"])
)

RUN_SERVICE = """[Unit]
RequiresMountsFor=/share
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=oneshot
Environment=HOME=/root
WorkingDirectory=/root
ExecStart=/bin/bash -c 'bash -eux /share/script >/share/output 2>&1; echo $$? >/share/status; sync'
[Install]
WantedBy=graphical.target
"""


def debian_mirror():
    ask = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Release: bookworm"]
    return subprocess.check_output(ask, text=True).split()[0]


def cached(name, recipe, make):
    """A folder that `make` fills, once for each recipe."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as drafts:
            (draft := Path(drafts, name)).mkdir()
            make(draft)
            if not folder.exists():  # Another worker may have been quicker.
                draft.rename(folder)
    return folder


def bootstrap(folder, packages, *flags, suite="bookworm", variant="apt"):
    """Any other suite than Debian 12's is Ubuntu's."""
    mirror = debian_mirror() if suite == "bookworm" else UBUNTU.format(suite)
    command = ["mmdebstrap", "--quiet", f"--variant={variant}", f"--include={','.join(packages)}"]
    command += [*flags, suite, folder, mirror]
    subprocess.run(["unshare", "--mount", *command], check=True)


def enter(root, *, binds=None, network=False):
    """The words that run a command in `root`. `binds` maps folders there to folders here."""
    mounts = ["mount -t proc none proc"]
    for inside, outside in {"dev": "/dev", "sys": "/sys", **(binds or {})}.items():
        Path(root, inside).mkdir(parents=True, exist_ok=True)
        mounts.append(f"mount --rbind {shlex.quote(str(outside))} {inside}")
    Path(root, "proc").mkdir(exist_ok=True)
    steps = [f"cd {shlex.quote(str(root))}", *mounts, *["ip link set lo up"] * (not network)]
    spaces = ["--mount", "--pid", "--fork", "--kill-child", *["--net"] * (not network)]
    return ["unshare", *spaces, "sh", "-ec", "; ".join([*steps, 'exec chroot . "$@"']), "sh"]


def _make_disk(packages, suite, folder):
    root = folder / "root"
    kernel = "linux-image-amd64" if suite == "bookworm" else "linux-image-virtual"
    to_boot = [kernel, "initramfs-tools", "systemd-sysv", "udev", "dbus"]
    bootstrap(root, [*to_boot, *packages], suite=suite)
    (root / "etc/fstab").write_text("share /share 9p trans=virtio,msize=512000,cache=mmap 0 0\n")
    (root / "etc/hostname").write_text("guest\n")
    (root / "etc/resolv.conf").unlink(missing_ok=True)  # It may be a link.
    (root / "etc/resolv.conf").write_text("")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n10.79.0.1 guest\n")
    (root / "etc/systemd/system/script.service").write_text(RUN_SERVICE)
    systemctl = ["systemctl", f"--root={root}", "--quiet"]
    subprocess.run([*systemctl, "enable", "script.service"], check=True)
    # A script starts those that it needs, since each takes long under emulation.
    if "docker.io" in packages:
        subprocess.run([*systemctl, "disable", "docker.service", "containerd.service"], check=True)
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(next(root.glob(f"boot/{name}-*")), folder / name)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk", "8G"], check=True)
    shutil.rmtree(root)


def boot(packages, share, script, *, suite="bookworm", timeout=1200):
    """Runs a bash script as root in an emulated machine, with systemd as process 1.

    The machine has two NUMA nodes of one processor each and no network card. It sees the folder
    `share` as /share, and its disk is as new at each boot.
    """
    image = cached(suite, (packages, RUN_SERVICE), lambda it: _make_disk(packages, suite, it))
    os.chmod(share, 0o755)
    (share / "script").write_text(script)
    for name in ("output", "status"):
        (share / name).unlink(missing_ok=True)
    command = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2,sockets=2"]
    command += ["-m", "6G", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
    for node in range(2):
        command += ["-object", f"memory-backend-ram,id=m{node},size=3G"]
        command += ["-numa", f"node,memdev=m{node},cpus={node}"]
    command += ["-kernel", image / "vmlinuz", "-initrd", image / "initrd.img"]
    command += ["-append", "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off"]
    command += ["-drive", f"file={image}/disk,format=raw,if=virtio,snapshot=on"]
    command += ["-virtfs", f"local,path={share},mount_tag=share,security_model=none"]
    console = run_command(command, timeout=timeout)
    assert (share / "status").exists(), f"the guest has crashed:\n{console.output}"
    output = (share / "output").read_text(errors="replace")
    return Result(int((share / "status").read_text()), output, "", console.seconds, [])
