"""Encryption for jobs that Ray or Spark starts."""

import os
import ssl
import subprocess
from collections.abc import Mapping
from typing import Any

from horovod.runner.hvdrun import PROGRAMS

VARIABLE = "HVD_ENCRYPT"
# The name in the job's certificate.
SERVER_NAME = "rendezvous"


def is_wanted(encrypt: bool | None, variables: Mapping[str, Any]) -> bool:
    """The argument decides, or else the workers' variables, or else this process's."""
    if encrypt is not None:
        return encrypt
    value = str(variables.get(VARIABLE, os.environ.get(VARIABLE, "")))
    return value.strip().lower() not in ("", "0", "f", "false", "n", "no")


def job_credentials(token: str) -> bytes:
    """The key and the certificate that follow from a job's token, as PEM."""
    command = [str(PROGRAMS / "hvd-agent"), "--job-credentials"]
    return subprocess.check_output(command, env=os.environ | {"HVD_JOB_TOKEN": token})


def tls_context(credentials: bytes, server: bool) -> ssl.SSLContext:
    """Shows the job's certificate, and accepts no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    # ssl reads keys only from a path, and this one must not reach a disk.
    with open(os.memfd_create("credentials"), "wb", buffering=0) as file:
        file.write(credentials)
        path = f"/proc/self/fd/{file.fileno()}"
        context.load_cert_chain(path)
        context.load_verify_locations(path)
    return context
