"""Runs a tf.data service, with one worker on each rank, until the training job shuts it down."""

import argparse
import shutil
from pathlib import Path

import horovod.tensorflow as hvd
from horovod.tensorflow.data.compute_service import TfDataServiceConfig, compute_worker_fn


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configfile", type=Path, help="written for the training job to read")
    parser.add_argument("--dispatchers", type=int, default=1, help="1, or one per training rank")
    parser.add_argument("--dispatcher-side", choices=["compute", "training"], default="compute")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for each part")
    return parser.parse_args()


def serve(options: argparse.Namespace) -> None:
    hvd.init()
    if hvd.rank() != 0:
        compute_worker_fn(hvd.broadcast_object(None))
        hvd.join()
        return
    config = TfDataServiceConfig.create(
        options.configfile,
        options.dispatchers,
        hvd.size(),
        options.dispatcher_side,
        options.timeout,
    )
    try:
        compute_worker_fn(hvd.broadcast_object(config))
        hvd.join()
    finally:
        options.configfile.unlink(missing_ok=True)
        shutil.rmtree(config.folder, ignore_errors=True)


def main() -> None:
    serve(parse_arguments())


if __name__ == "__main__":
    main()
