import pytest
from PIL import Image

import boxforge
from examples.sample.scenes import make_scene
from tests.support.paths import SAMPLE


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A folder of images for the sample."""
    folder = tmp_path_factory.mktemp("scenes")
    for seed in range(1_000_000, 1_000_006):
        Image.fromarray(make_scene(seed).image).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="session")
def sample_fp32(tmp_path_factory):
    return boxforge.rewrite(SAMPLE, tmp_path_factory.mktemp("fp32") / "model.onnx")


@pytest.fixture(scope="session")
def sample_fp16(tmp_path_factory):
    return boxforge.rewrite(
        SAMPLE, tmp_path_factory.mktemp("fp16") / "model.onnx", precision="fp16"
    )
