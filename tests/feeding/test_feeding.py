import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageFile

from boxforge.errors import InputError
from boxforge.feeding import ImageFeeder, find_samples
from boxforge.images import preprocess_and_place
from tests.support.inputs import taking

IMAGE = "float[n,3,4,6] x"
PAIR = taking(f"{IMAGE}, float[n,2] scale_factor")
STACK = np.random.default_rng(0).random((5, 3, 4, 6), np.float32)
SAVERS = {
    "plain.npy": np.save,
    "capitals.NPY": np.save,
    "feeds.npy": lambda file, stack: np.save(file, stack[:, None]),
    "fortran.npy": lambda file, stack: np.save(file, np.asfortranarray(stack)),
    "big-endian.npy": lambda file, stack: np.save(file, stack.astype(">f4")),
    "lone.npz": np.savez,
    "labelled.npz": lambda file, stack: np.savez(
        file, x=stack, scale_factor=np.ones(2, "f"), labels=np.array([{}])
    ),
    "packed.npz": np.savez_compressed,
    "fortran.npz": lambda file, stack: np.savez_compressed(file, np.asfortranarray(stack)),
}


def saved(folder, name, stack):
    with (folder / name).open("wb") as file:
        SAVERS[name](file, stack)
    return folder / name


@pytest.mark.parametrize("name", SAVERS)
def test_any_choice_of_entries_is_fed_as_it_was_saved(name, tmp_path):
    samples, order = find_samples(PAIR, saved(tmp_path, name, STACK)), [3, 0, 4, 4, 1]
    feeder = ImageFeeder(PAIR, [samples[index] for index in order], None)
    feeds = feeder.feeds([feeder.item(index) for index in range(5)])
    np.testing.assert_array_equal(feeds["x"], STACK[order], strict=True)
    np.testing.assert_array_equal(feeds["scale_factor"], np.ones((5, 2)))
    assert feeder.names[0] == f"{name}[3]" and feeder.placement(0) is None
    np.savez(tmp_path / "one.npz", **feeder.item(0))
    digests = [one.digest() for one in samples]
    assert len(set(digests)) == 5
    assert find_samples(PAIR, tmp_path / "one.npz")[0].digest() == digests[3]


def test_named_arrays_feed_a_model_with_two_images_or_none(tmp_path):
    boxes, config = STACK[:, 0, :, :5], np.array([1, 2, 3])
    np.savez(tmp_path / "a.npz", x=STACK, y=-STACK, boxes=boxes, config=config)
    for inputs, due in [
        (f"{IMAGE}, float[n,3,4,6] y", {"x": STACK[2:3], "y": -STACK[2:3]}),
        ("float[m,5] boxes, int64[3] config", {"boxes": boxes[2], "config": config}),
    ]:
        feeder = ImageFeeder(taking(inputs), [tmp_path / "a.npz"], None)
        np.testing.assert_equal(feeder.feeds([feeder.item(2)]), due)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": STACK.transpose(0, 2, 3, 1)}, r"x in .*bad.npz has shape \[5, 4, 6, 3\]"),
        ({"x": STACK.astype(np.uint8)}, "is uint8, but input x takes float32"),
        ({"x": STACK[:0]}, "empty stack"),
        ({"x": np.where(STACK[3] == STACK, np.nan, STACK)}, "NaN or infinity in sample 3"),
        ({"x": np.array([{}])}, "pickled objects"),
        ({"scale_factor": STACK[:, 0, 0, :2]}, "no array for input x"),
        ({"x": STACK, "scale_factor": STACK[:2, 0, 0, :2]}, "has 2 samples, but another has 5"),
        ({"a": STACK, "b": STACK}, "holds a, b, but the model needs a .npz with x, scale_factor"),
    ],
)
def test_bad_tensors_are_named(arrays, message, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=message):
        ImageFeeder(PAIR, find_samples(PAIR, tmp_path), None)


def test_a_misspelt_input_is_not_fed_ones(tmp_path):
    np.savez(tmp_path / "a.npz", x=STACK, scalefactor=STACK[:, 0, 0, :2])
    assert ImageFeeder(PAIR, [tmp_path / "a.npz"], {"inputs": {"scale_factor": 2}}).names
    with pytest.raises(InputError, match="no array for input scale_factor"):
        ImageFeeder(PAIR, [tmp_path / "a.npz"], None)


@pytest.mark.parametrize("name", ["plain.npy", "lone.npz", "packed.npz"])
def test_a_damaged_file_is_refused_or_read(name, tmp_path):
    path, rng = saved(tmp_path, name, STACK[:2]), np.random.default_rng(1)
    content = path.read_bytes()
    for length in rng.integers(0, len(content), 20):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=name):
            find_samples(PAIR, path)
    for place in rng.integers(-100, 200, 100):
        changed = bytearray(content)
        changed[place] = rng.integers(256)
        path.write_bytes(changed)
        try:
            assert find_samples(PAIR, path)
        except InputError as error:
            assert name in str(error)


@pytest.mark.parametrize("name", ["plain.npy", "lone.npz", "packed.npz"])
def test_a_stack_is_never_held_whole(name, tmp_path):
    model, stack = taking("float[1,3,64,64] x"), np.zeros((400, 3, 64, 64), np.float32)
    path = saved(tmp_path, name, stack)
    tracemalloc.start()
    feeder = ImageFeeder(model, find_samples(model, path), None)
    feeder.item(399), feeder.item(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stack.nbytes / 4


def test_images_win_over_tensor_files_and_are_known_by_content(tmp_path):
    saved(tmp_path, "plain.npy", STACK)
    Image.new("RGB", (9, 5)).save(tmp_path / "a.png")
    shutil.copy(tmp_path / "a.png", tmp_path / "b.png")
    Image.new("RGB", (9, 6)).save(tmp_path / "c.png")
    a, b, c = find_samples(PAIR, tmp_path)
    assert a.digest() == b.digest() != c.digest()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_placement_needs_no_pixels(suffix, orientation, tmp_path, monkeypatch):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    Image.new("RGB", (30, 10)).save(path, **({"exif": exif} if orientation > 1 else {}))
    due = preprocess_and_place(path, 3, 4, 6)[1]
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert ImageFeeder(PAIR, [path], None).placement(0) == due


def test_other_inputs_get_constants_or_the_usual_values():
    model = taking(f"{IMAGE}, float[n,2] im_shape, float[1,2] scale_factor, int64 limit")
    feeder = ImageFeeder(model, [], {"inputs": {"scale_factor": [2, 0.5], "limit": 7}})
    due = {"x": STACK[:2], "im_shape": [[4, 6]] * 2, "scale_factor": [[2, 0.5]], "limit": 7}
    np.testing.assert_equal(feeder.feeds(list(STACK[:2])), due)
    assert feeder.description.endswith("im_shape = 4,6; scale_factor = 2,0.5; limit = 7")
