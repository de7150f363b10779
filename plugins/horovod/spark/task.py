"""What a rank can know of its Spark task."""

import json
import os

GPUS_VARIABLE = "HVD_SPARK_GPUS"


def get_available_devices() -> list[str]:
    """The addresses of the GPUs that Spark has given this rank's task."""
    return list(json.loads(os.environ.get(GPUS_VARIABLE, "[]")))
