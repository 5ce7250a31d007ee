import base64

import numpy as np
import pytest
from PIL import Image

import packwell as pw
from packwell.tasks.pictures.decoding import Picture
from tests.tasks.folders import encoded, feature_graph, photo, picture_folder, write

GREEN = Image.new("RGB", (20, 10), (0, 255, 0))


def data_url(content):
    return "data:image/png;base64," + base64.encodebytes(content).decode()


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return pw.Encoder(picture_folder(tmp_path_factory.mktemp("pictures")), max_pixels=10_000)


def test_every_form_gives_one_answer(encoder, tmp_path):
    path = tmp_path / "green.png"
    path.write_bytes(content := encoded(GREEN))
    forms = [GREEN, path, str(path), content, data_url(content), {"image": data_url(content)}]
    forms += [encoded(GREEN.convert(mode)) for mode in ("RGBA", "P")]
    forms += [encoded(GREEN, "WEBP", lossless=True), encoded(GREEN.convert("CMYK"), "JPEG")]
    powers = np.exp([-1, 1, -1])
    for result in [encoder.classify(path), *encoder.classify(forms)]:
        assert result.label == "green"
        np.testing.assert_allclose(result.probs, powers / powers.sum(), atol=1e-6)


def test_the_feature_maps_of_an_export_are_averaged(tmp_path):
    write(picture_folder(tmp_path), {"model.onnx": feature_graph("last_hidden_state")})
    result = pw.Encoder(tmp_path).embed([GREEN, Image.new("L", (3, 5), 255)])
    np.testing.assert_allclose(result, [[-1, 1, -1], [1, 1, 1]], atol=1e-6)
    assert result.tokens == (0, 0)


def test_a_picture_is_turned_upright():
    upright, exif = photo(12, 8), Image.Exif()
    exif[0x0112] = 6
    content = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    np.testing.assert_array_equal(Picture(content, "it", 96).decode(), upright)


@pytest.mark.parametrize(
    ("item", "error", "message"),
    [
        (encoded(photo(101, 100))[:60], pw.TooLarge, "101 x 100 pixels"),
        (encoded(photo(90, 90))[:200], pw.InvalidParameter, "may be damaged"),
        (encoded(GREEN)[:36], pw.InvalidParameter, "damaged"),
        (encoded(GREEN, "GIF"), pw.InvalidParameter, "not a PNG, JPEG or WebP"),
        (encoded(Image.new("I;16", (4, 4))), pw.UnsupportedParameter, "8-bit"),
        (Image.new("RGB", (1, 300)), pw.InvalidParameter, "crop it"),
        (Image.new("RGB", (0, 0)), pw.InvalidParameter, "0 x 0"),
        ("data:image/png;base64,?", pw.InvalidParameter, "not base64"),
        ("http://127.0.0.1/cat.png", pw.InvalidParameter, "No other URL is fetched"),
        ({"image": __file__}, pw.InvalidParameter, "must be a data URL"),
        ("a long text " * 100, pw.NotFound, "takes pictures"),
        (np.zeros((8, 8, 3)), pw.InvalidParameter, "takes a picture"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_bad_pictures(encoder, item, error, message):
    with pytest.raises(error, match=f"input 1.*{message}"):
        encoder.classify([GREEN, item])


@pytest.mark.parametrize(
    "setting",
    [
        {"do_flip_channel_order": True},
        {"do_pad": True},
        {"resample": 9},
        {"size": {"shortest_edge": 8, "longest_edge": 9}},
        {"size": 10**6},
        {"image_std": 0},
        {"image_processor_type": "CLIPImageProcessor"},
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, setting):
    with pytest.raises(pw.Error, match=next(iter(setting))):
        pw.Encoder(picture_folder(tmp_path, **setting))
