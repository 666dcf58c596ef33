"""All that a GPU can show without TensorRT, the most valuable first, in under ten minutes.

    python -m tests.on_gpu [-o FOLDER] [arguments for benchmarks.gpu]

Each step's output goes to a file as it comes. It exits 0 only if every step ran and passed; the
plugin's step needs TensorRT's headers, from TENSORRT_ROOT.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from boxforge.native import toolchain
from tests.support.builds import built_for_gpu, plugin_on_gpu
from tests.support.paths import ROOT

SECONDS, SECONDS_TO_REPORT = 570, 5
#: The other files' tests for a GPU need TensorRT.
FILES = [f"ops/test_{name}" for name in ("nms", "decode_nms", "rotated_iou")]
FILES += [f"plugins/test_{name}" for name in ("crowds", "executor", "gpu")]
FILES += ["graph_rewrite/test_head_codings", "test_torch"]


def steps(benchmark_arguments):
    """Each with its share of the time that is left, so that a slow one cannot starve the rest."""
    workers = min(len(os.sched_getaffinity(0)), 12)
    tests = ["pytest", "-v", "-m", "gpu", f"--numprocesses={workers}", "--dist=worksteal"]
    tests += [f"tests/{name}.py" for name in FILES]
    return {
        "benchmark": (0.45, ["benchmarks.gpu", *benchmark_arguments]),
        "conformance": (0.5, [*tests, "-k", "not compute_sanitizer and not graph_capture"]),
        "plugin": (0.3, [*tests, "-k", "graph_capture"]),
        "compute-sanitizer": (1, [*tests, "-k", "compute_sanitizer"]),
    }


def run_step(module, log, seconds):
    """Returns whether it passed, and a line about it."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    with log.open("w") as output:
        step = subprocess.Popen(
            [sys.executable, "-u", "-m", *module],
            cwd=ROOT,
            env=os.environ | threads,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = step.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(step.pid, signal.SIGINT)  # pytest then reports the failures so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                step.wait(SECONDS_TO_REPORT)
            return False, "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(step.pid, signal.SIGKILL)
    if module[0] != "pytest":
        return status == 0, "failed" if status else "done"
    counts = log.read_text().strip().splitlines()[-1].strip("= ")
    if status == 0 and "passed" not in counts:
        return False, f"not run, and the file says why: {counts}"
    return status == 0, counts


def build_ahead(build):
    """The step that needs it reports a failure, or the reason to skip."""
    with contextlib.suppress(Exception, pytest.skip.Exception):
        build()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/gpu"))
    options, benchmark_arguments = parser.parse_known_args()
    if not toolchain.find_gpu():
        sys.exit("This machine has no NVIDIA GPU. `make test` runs the kernels on the CPU.")
    options.output.mkdir(parents=True, exist_ok=True)
    end, failed = time.monotonic() + SECONDS, False
    with ThreadPoolExecutor() as builds:  # While the benchmark compiles its own library.
        builds.map(build_ahead, [lambda: built_for_gpu("run_case_gpu"), plugin_on_gpu])
        for name, (share, module) in steps(benchmark_arguments).items():
            log, start = options.output / f"{name}.txt", time.monotonic()
            passed, line = run_step(module, log, share * (end - start))
            failed |= not passed
            print(f"{name}: {line} ({time.monotonic() - start:.0f} s, {log})", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
