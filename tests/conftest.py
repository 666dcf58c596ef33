import pytest
from PIL import Image

import boxforge
from examples.sample.scenes import make_scene
from tests.support.paths import SAMPLE

#: The slowest first, so that no worker ends the run alone with a long file.
SLOW_FILES = ["executor", "nvcc", "decode_nms", "nms", "verify", "recognise"]


def pytest_configure(config):
    config.option.loadscopereorder = False  # Or xdist starts with the files that have most tests.


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        ranks = {f"test_{name}": rank for rank, name in enumerate(SLOW_FILES)}
        items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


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
