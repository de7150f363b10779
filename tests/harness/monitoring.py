"""Asks an agent as monitoring systems do, with their libraries, from a machine of a Cluster."""

import collections
import sys

from harness.job import run_command

HEALTH = """
import sys, grpc
from grpc_health.v1 import health_pb2 as messages, health_pb2_grpc as service
stub = service.HealthStub(grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]))
answer = stub.Check(messages.HealthCheckRequest(), timeout=60, wait_for_ready=True)
print(messages.HealthCheckResponse.ServingStatus.Name(answer.status), end="")
"""
SCRAPE = """
import sys, http.client
server = http.client.HTTPConnection(sys.argv[1])
server.request("GET", "/metrics")
sys.stdout.buffer.write(server.getresponse().read())
"""


def health(machine, address):
    return run_command([*machine.enter, sys.executable, "-c", HEALTH, address]).stdout


def metrics(machine, address):
    """Each metric's (labels, value) pairs."""
    from prometheus_client.parser import text_string_to_metric_families

    text = run_command([*machine.enter, sys.executable, "-c", SCRAPE, address]).stdout
    samples = collections.defaultdict(list)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            samples[sample.name].append((sample.labels, sample.value))
    return samples
