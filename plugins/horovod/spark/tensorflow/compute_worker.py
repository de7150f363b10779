"""A tf.data service with one worker in each of Spark's slots. Run this file with spark-submit."""

import pyspark

import horovod.spark
from horovod.tensorflow.data.compute_worker import parse_arguments, serve


def main() -> None:
    options = parse_arguments()
    with pyspark.SparkContext.getOrCreate():
        horovod.spark.run(serve, [options])


if __name__ == "__main__":
    main()
