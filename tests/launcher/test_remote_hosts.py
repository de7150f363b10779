"""Hosts behind a real sshd."""

import ast
import re
import signal

import pytest

from harness import Cluster, run_command, smoke, start_command, wait_until

pytestmark = pytest.mark.root

GATHER_HOSTS = """
    import socket
    from horovod.common import basics, objects
    basics.init()
    print(objects.allgather_object(socket.gethostname()))
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2) as cluster:
        # The second host's interface has a name of its own.
        cluster.hosts[1].shell("ip link set eth0 down; ip link set eth0 name ens5 up")
        # hvdrun's machine also has a network that the others can't reach, and lists it first.
        cluster.head.shell("ip address add 10.78.0.1/24 dev lo")
        yield cluster


def hvdrun(cluster, *words, env=None, **options):
    command = [*cluster.head.enter, "hvdrun", *words]
    return run_command(command, env=cluster.env | (env or {}), check=False, **options)


def test_arguments_and_environment_arrive_unchanged(cluster, tmp_path):
    arguments = ["a b", "", '{"k": 1}', "*", "-np"]
    sent = {"A.B": "1", "TEXT": "a 'b' \"c\" $HOME\n`d` é", "LARGE": "x" * 100_000}
    script = f"""
        import os, sys
        print([sys.argv[1:], os.getcwd(), [os.getenv(name) for name in {[*sent]}]])
        print(os.getenv("CUDA_VISIBLE_DEVICES"), file=sys.stderr)
    """
    env = sent | {"CUDA_VISIBLE_DEVICES": "3"}
    result = cluster.run(script, *arguments, hosts="head:1,node1:1", env=env, cwd=tmp_path)
    seen = [ast.literal_eval(line.partition(":")[2]) for line in result.stdout.splitlines()]
    assert seen == [[arguments, str(tmp_path), [*sent.values()]]] * 2
    assert sorted(result.stderr.splitlines()) == ["[0]<stderr>:3", "[1]<stderr>:None"]


@pytest.mark.parametrize("flags", [[], ["--network-interface", "nosuch0,ens5,eth0"]])
def test_hosts_find_each_other_whatever_their_interfaces_are_called(cluster, flags):
    result = cluster.run(GATHER_HOSTS, hosts="head:1,node1:1,node2:1", flags=flags)
    assert result.stdout.count("['head', 'node1', 'node2']") == 3


def test_ipv6(cluster):
    for number, (machine, name) in enumerate(
        zip([cluster.head, *cluster.hosts], ["eth0", "eth0", "ens5"], strict=True)
    ):
        machine.shell(f"ip address add fd77::{number + 1}/64 dev {name} nodad")
    try:
        result = cluster.run(GATHER_HOSTS, hosts="head:1,[fd77::2]:1,[fd77::3]:1")
    finally:
        cluster.head.shell("ip address del fd77::1/64 dev eth0")
    assert result.stdout.count("['head', 'node1', 'node2']") == 3


def test_a_job_goes_on_while_hvdrun_is_cut_off(cluster, tmp_path):
    source = f"""
        hvd.init(); report()
        while not os.path.exists("{tmp_path}/go"): time.sleep(0.02)
        for _ in range(70):  # Longer than any silence that hosts forgive each other.
            assert total("large", 1 << 18) == 3
            time.sleep(0.1)
        open("{tmp_path}/done", "w")
    """
    command = [*cluster.head.enter, "hvdrun", "-H", "node1,node2", *smoke.command(source)]
    with start_command(command, env=cluster.env) as job:
        job.wait_for_output("sum 3", 2)
        # Only its own traffic: the head also holds the bridge between the others.
        rule = "type filter hook input priority 0; policy drop;"
        cluster.head.shell(f"echo 'table ip t {{ chain i {{ {rule} }}; }}' | nft -f -")
        try:
            (tmp_path / "go").touch()
            wait_until((tmp_path / "done").exists, "the ranks' work")
        finally:
            cluster.head.heal()
        job.wait()


def test_an_allocation_gives_the_hosts(cluster):
    env = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_TASKS_PER_NODE": "2,1"}
    result = hvdrun(cluster, "sh", "-c", "echo $(hostname) $NCCL_SOCKET_IFNAME", env=env)
    assert sorted(result.stdout.splitlines()) == [
        "[0]<stdout>:node1 eth0",
        "[1]<stdout>:node1 eth0",
        "[2]<stdout>:node2 ens5",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", 2222], r"host node\d: ssh exited with code 255: ssh: connect .*Connection refused"),
        (["--network-interface", "eth0"], "host node2: no network interface named eth0"),
    ],
)
def test_a_host_that_can_not_start_is_named_and_nothing_runs(cluster, flags, message):
    result = hvdrun(cluster, "-H", "head,node1,node2", *flags, "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(message, result.stderr)
    cluster.assert_idle()


def test_a_silent_host_times_out(cluster):
    cluster.hosts[0].partition()
    try:
        result = hvdrun(cluster, "-H", "node1", "--start-timeout", 1, "true")
    finally:
        cluster.hosts[0].heal()
    assert "host node1: it was not ready within 1 s" in result.stderr


def test_a_firewall_is_named(cluster):
    rule = "type filter hook output priority 0; tcp flags == syn reject with tcp reset;"
    cluster.hosts[0].shell(f"echo 'table ip t {{ chain o {{ {rule} }}; }}' | nft -f -")
    try:
        result = hvdrun(cluster, "-H", "node1", "true")
    finally:
        cluster.hosts[0].heal()
    assert re.search(r"host node1: it can't reach hvdrun .*10\.77\.0\.100: Conn", result.stderr)


def test_a_talkative_login_does_no_harm(cluster, tmp_path):
    ssh = tmp_path / "ssh"
    ssh.write_text(f'#!/bin/sh\nprintf "Welcome\\n$ "\nexec {cluster.folder}/bin/ssh "$@"\n')
    ssh.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{cluster.env['PATH']}"}
    assert hvdrun(cluster, "-H", "node1", "hostname", env=env).output == "[0]<stdout>:node1\n"


def test_another_version_on_a_host_is_named(cluster, tmp_path):
    (tmp_path / "ssh").write_text("#!/bin/sh\necho 'hvd supervisor 9.9 (protocol 99)'; cat >&-")
    (tmp_path / "ssh").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{cluster.env['PATH']}"}
    assert "host node1: it has hvd 9.9" in hvdrun(cluster, "-H", "node1", "true", env=env).stderr


def test_nothing_outlives_a_killed_launcher(cluster):
    script = "(setsid sleep 120 &); sleep 120"
    command = [*cluster.head.enter, "hvdrun", "-H", "node1,node2", "sh", "-c", script]
    with start_command(command, env=cluster.env) as job:
        for host in cluster.hosts:
            host.sshd.wait_for_pids("sleep", 2)
        job.send_signal(signal.SIGKILL)
        job.wait(check=False)
    cluster.assert_idle()


def test_a_host_without_the_working_directory_starts_at_home(cluster):
    folder = "/run/only-here"  # Each machine has a /run of its own.
    script = f'mkdir -p {folder}; cd {folder}; exec "$@"'
    command = [*cluster.head.enter, "sh", "-c", script, "sh", "hvdrun", "-H", "head,node1", "pwd"]
    result = run_command(command, env=cluster.env)
    first, second = sorted(result.stdout.splitlines())
    assert first == f"[0]<stdout>:{folder}" and second.startswith("[1]<stdout>:/")
    assert (
        f"host node1 has no folder {folder}, so its ranks start in {second[12:]}" in result.stderr
    )


def test_lsf_gets_a_rank_for_each_gpu_and_none_on_its_launch_node(cluster, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'; echo 'GPU 1: A'")
    (tmp_path / "ssh").write_text(
        f"""#!/bin/bash
        exec {cluster.folder}/bin/ssh "${{@:1:$#-1}}" "PATH={tmp_path}:/usr/bin; ${{@: -1}}" """
    )
    for program in tmp_path.iterdir():
        program.chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{cluster.env['PATH']}",
        "LSB_MCPU_HOSTS": "head 1 node1 42 node2 42",
    }
    names = re.findall(r":(\w+)", hvdrun(cluster, "hostname", env=env).stdout)
    assert sorted(names) == ["node1", "node1", "node2", "node2"]
