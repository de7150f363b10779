"""Each framework starts once, on a machine with no route out, and runs on_ray.py or on_spark.py."""

import functools
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness import Cluster, run_command, start_command

pytestmark = pytest.mark.root


@functools.cache
def outcome(program):
    # Ray's sockets need a short path.
    with Cluster(1) as cluster, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        host = cluster.hosts[0]
        env = {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": 0,
            "PYSPARK_PYTHON": sys.executable,
            "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1",
        }
        command = [*host.enter, sys.executable, Path(__file__).with_name(program)]
        return run_command(command, env=env, check=False, timeout=400)


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
@pytest.mark.parametrize(
    "check",
    ["static", "too_large", "coordinator", "replaced", "all_lost", "older_elastic", "discovery"],
)
def test_ray(check):
    assert f"passed {check}\n" in outcome("on_ray.py").stdout, outcome("on_ray.py").output[-6000:]


@pytest.mark.skipif(not find_spec("pyspark"), reason="needs Spark")
@pytest.mark.parametrize(
    "check",
    [
        "results_and_output",
        "failure",
        "too_large",
        "encrypted",
        "elastic_replaced",
        "elastic_limits",
        "again",
    ],
)
def test_spark(check):
    assert f"passed {check}\n" in outcome("on_spark.py").stdout, outcome("on_spark.py").output[
        -6000:
    ]


READS_FROM_SERVICE = """
import sys, tensorflow as tf
from horovod.tensorflow.data.compute_service import TfDataServiceConfig, tf_data_service
config = TfDataServiceConfig.read(sys.argv[1], wait_for_file_creation=True)
with tf_data_service(config, 0):
    print("read", sorted(map(int, tf.data.Dataset.range(4).send_to_data_service(config, 0))))
config.compute_client().shutdown()
"""


@pytest.mark.extended
def test_spark_runs_a_data_service(tmp_path):
    script = find_spec("horovod.spark.tensorflow.compute_worker").origin
    submit = ["spark-submit", "--master", "local[1]", "--conf", "spark.ui.enabled=false", script]
    env = {"HOME": tmp_path, "PYSPARK_PYTHON": sys.executable}
    with Cluster(1) as cluster:
        enter, config = cluster.hosts[0].enter, tmp_path / "compute.json"
        with start_command([*enter, *submit, config], env=env, timeout=300) as service:
            reader = [*enter, sys.executable, "-c", READS_FROM_SERVICE, config]
            assert "read [0, 1, 2, 3]" in run_command(reader, timeout=300).stdout
            service.wait()
