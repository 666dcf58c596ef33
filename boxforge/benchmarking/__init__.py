"""Times an original against its conversion, on the same inputs."""

from boxforge.benchmarking.job import bench
from boxforge.benchmarking.results import Benchmark, Timing

__all__ = ["Benchmark", "Timing", "bench"]
