"""nvcc's view of the kernels, and the adapter under TensorRT's real lean runtime."""

import re

import numpy as np
import pytest

from boxforge.native import toolchain
from boxforge.native.plugin import SOURCES, build_plugin
from tests.support.builds import built_with_nvcc, harness, required, run
from tests.support.cases import (
    ROTATED,
    UPRIGHT,
    assert_same,
    random_case,
    run_program,
    start_program,
)
from tests.support.models import batches, case_from, command


@pytest.mark.parametrize("architecture", [75, 87, 90])
def test_kernels_need_no_stack_and_only_launch_and_clear(architecture, tmp_path):
    compiled = tmp_path / "kernels.o"
    report = run(
        *(toolchain.find_nvcc(), "-std=c++17", "-O2", f"-arch=sm_{architecture}", "-Xptxas=-v"),
        *("-Werror=all-warnings", f"-I{SOURCES}", f"-I{SOURCES / 'include'}"),
        *("-c", SOURCES / "cuda/decode_nms.cu", "-o", compiled),
    )
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report) == ["0"] * 12
    calls = set(re.findall(r" U (cuda\w+)", run("nm", compiled)))
    assert calls == {"cudaLaunchKernel", "cudaMemsetAsync", "cudaGetErrorString"}


def test_the_gpu_runner_links_and_without_a_gpu_fails_cleanly():
    if toolchain.find_gpu():
        pytest.skip("with a GPU, the conformance suite runs it")
    done = start_program(random_case(0, UPRIGHT), built_with_nvcc("run_case_gpu", 87))
    assert done.returncode == 1
    assert re.search(b"CUDA|driver", done.stderr)


@pytest.mark.parametrize(("dtype", "channel_last"), [("f4", False), ("f2", False), ("f2", True)])
def test_from_creation_to_enqueue(dtype, channel_last):
    # No attribute has its default, so one that is lost in serialisation changes the result.
    values = ROTATED | {
        "cell_offset": 0.25,
        "score_threshold": 0.6,
        "max_det": 50,
        "max_candidates": 55,
        "overlap": "probiou",
        "suppression": "fast",
        "class_agnostic": 1,
    }
    case = random_case(1, values, dtype=dtype)
    case.channel_last = channel_last
    assert_same(run_program(case, *harness()), case.expected())


def test_the_plugin_made_from_the_samples_node_gives_its_detections(sample_fp32, scenes):
    case, detections = case_from(sample_fp32, next(batches(sample_fp32.model, scenes)))
    outputs = run_program(case, *harness())
    assert outputs[0][0, 0] == len(detections) > 5
    np.testing.assert_allclose(outputs[1][0, : len(detections)], detections.boxes, atol=1e-3)


@pytest.mark.parametrize("field", [{"max_det": -1}, {"iou_threshold": 1}, {"overlap": "giou"}])
def test_a_bad_field_is_logged_and_gives_no_plugin(field):
    case = random_case(2, UPRIGHT)
    case.fields = case.values | field
    done = start_program(case, *harness())
    assert done.returncode == 1
    assert f"{next(iter(field))} must be" in done.stderr.decode()
    assert "createPlugin gave no plugin" in done.stderr.decode()


def test_build_plugin_gives_a_library_that_the_runtime_loads(tmp_path, monkeypatch, capsys):
    required(toolchain.find_tensorrt_headers)
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path / "cache"))
    library = tmp_path / "new folder" / "plugin.so"
    assert command(capsys, "build-plugin", "-o", library, "--arch", 87)[0] == 0
    assert not re.search(r"libcuda|libnvinfer", run("readelf", "--dynamic", library))
    cached = build_plugin([87])
    assert cached.read_bytes() == library.read_bytes()
    assert len(list((tmp_path / "cache").iterdir())) == 1

    # Everything up to the launch works; that fails, on host memory or for want of a GPU.
    if not toolchain.find_gpu():
        program, runtime, _ = harness()
        done = start_program(random_case(3, ROTATED), program, runtime, library)
        assert re.search(
            r"BoxforgeDecodeNMS: CUDA: .*\n(.*\n)*enqueue failed", done.stderr.decode()
        )


@pytest.mark.parametrize(("version", "words"), [(None, "holds no include"), (8, "10.3 or newer")])
def test_build_plugin_without_usable_headers_exits_3(version, words, tmp_path, monkeypatch, capsys):
    if version:
        (tmp_path / "NvInferRuntime.h").touch()
        (tmp_path / "NvInferVersion.h").write_text(f"#define NV_TENSORRT_MAJOR {version}\n")
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path))
    status, _, error = command(capsys, "build-plugin", "-o", tmp_path / "plugin.so")
    assert (status, words in error, (tmp_path / "plugin.so").exists()) == (3, True, False)
