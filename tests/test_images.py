import numpy as np
import pytest
from PIL import Image

from boxforge.errors import InputError
from boxforge.images import find_images, preprocess

GREY = np.random.default_rng(0).integers(0, 256, (8, 16), dtype=np.uint8)


def turned_with_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


FORMS = {
    "rgb.bmp": lambda path: Image.fromarray(GREY).convert("RGB").save(path),
    "grey.PNG": lambda path: Image.fromarray(GREY).save(path),
    "alpha.png": lambda path: Image.fromarray(GREY).convert("RGBA").save(path),
    "palette.png": lambda path: Image.fromarray(GREY).convert("P").save(path),
    "cmyk.tif": lambda path: Image.fromarray(GREY).convert("CMYK").save(path),
    "deep.png": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "deep.tiff": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "turned.png": turned_with_exif,
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_form_gives_the_same_letterbox(name, channels, tmp_path):
    FORMS[name](tmp_path / name)
    expected = np.full((channels, 16, 16), 114, np.float32)
    expected[:, 4:12] = GREY
    np.testing.assert_array_equal(preprocess(tmp_path / name, channels, 16, 16), expected / 255)


def test_colours_are_rgb_and_scaled_to_fit(tmp_path):
    Image.new("RGB", (30, 60), (255, 51, 0)).save(tmp_path / "tall.png")
    pixels = preprocess(tmp_path / "tall.png", 3, 16, 32)
    assert pixels[:, 8, 16].tolist() == pytest.approx([1, 0.2, 0])
    assert np.flatnonzero(pixels[0, 0] == 1).tolist() == list(range(12, 20))


def test_nested_images_are_found_and_stray_files_ignored(tmp_path):
    (tmp_path / "día 1").mkdir()
    wanted = [tmp_path / "a.JPG", tmp_path / "día 1/b.png"]
    for path in wanted:
        Image.fromarray(GREY).save(path)
    for stray in ("Thumbs.db", "._a.JPG", "labels.txt"):
        (tmp_path / stray).write_text("not an image")
    assert find_images(tmp_path) == wanted


def test_no_images_or_a_corrupt_one_is_an_error(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        find_images(tmp_path)
    (tmp_path / "bad.jpg").write_text("not an image")
    with pytest.raises(InputError, match=r"bad\.jpg"):
        find_images(tmp_path)
