"""Trying a model in the console, and running the calls that it writes."""

import json
import sys

import numpy as np
import pytest

from tests.graph.models import Net
from tests.ops.browser import expect
from tests.ops.console.user import variant
from tests.ops.support import run, shell_environment
from tests.server.samples import IMAGE, npy, scaler, tensor
from tests.support.encoder import Encoder

pytestmark = pytest.mark.cluster

HOSTILE = """<img src=x onerror="window.hit=1"></bdi><script>hit=1</script>&amp;\u202e$&'`x`\\"""
PIXELS = "(c) => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"


def assert_the_calls_give(user, folder, name, expected):
    codes = {}
    for details, language in zip(
        user.dialog.locator("details").all(), ("curl", "python"), strict=True
    ):
        user.activate(details.locator("summary"))
        codes[language] = details.locator("pre").text_content()
    if "@request.bin" in codes["curl"]:
        with user.page.expect_download() as download:
            user.press("Save request.bin")
        download.value.save_as(folder / "request.bin")
    options = {"cwd": folder, "env": shell_environment()}
    outputs = json.loads(run("sh", "-c", codes["curl"], **options))["outputs"]
    (found,) = (each for each in outputs if each["name"] == name)
    np.testing.assert_array_equal(np.reshape(found["data"], found["shape"]), expected)
    printing = f"\nprint(outputs[{name!r}].tolist())"
    found = json.loads(run(sys.executable, "-c", codes["python"] + printing, **options))
    np.testing.assert_array_equal(found, expected)


def test_example_values_run_as_they_are(user, server):
    server.client.push_model("text", Encoder().content)
    server.client.push_model("picture", scaler(2))
    server.client.create_operator("resize", "resize_bilinear2d")
    for label, output, pictures in (
        ("text:1", "logits FP32 [1, 3]", 0),
        ("picture:1", "scaled FP32 [1, 3, 224, 224], from 0 to 2", 1),
        ("resize", "output FP32 [1, 64, 64, 3]", 1),
    ):
        user.open(f"Try {label}")
        user.press("Run")
        expect(user.dialog).to_contain_text(output)
        expect(user.dialog).to_contain_text("Answered in")
        expect(user.dialog.locator("canvas")).to_have_count(pictures)
        user.assert_fits()
        user.close()
    user.open("Try resize")
    expect(user.dialog.locator("output")).to_be_empty()


def test_typed_values_and_their_picture(user, server, tmp_path):
    server.client.push_model("net", scaler(2))
    user.open("Try net:1")
    for shape, values, words in (
        ("1, -3", "1", "x: its shape must be sizes"),
        ("1, 3, 9999, 9999", "1", "needs a .npy file"),
        ("1, 3, 2, 2", "1, <b>", "x: <b> is not a number"),
        ("1, 4, 2, 2", "1", "[1, 4, 2, 2]"),
        ("[1 x 3 x 2 x 2]", "5, 0, 0, 0, .0", "10, 0, 0, 0, 0, 10, 0, 0, 0, 0, 10, 0"),
    ):
        user.type("Shape", shape)
        user.type("Values", values)
        user.press("Run")
        expect(user.dialog.locator("output")).to_contain_text(words)
    pixels = np.reshape(user.dialog.locator("canvas").evaluate(PIXELS), (4, 4))
    np.testing.assert_array_equal(pixels[:, :3], 255 * np.eye(4, 3))  # Red, green, blue, black.
    assert_the_calls_give(user, tmp_path, "scaled", 10 * np.eye(3, 4).reshape(1, 3, 2, 2))


FILES = {
    "plain.npy": npy(IMAGE),
    "columns big-endian.npy": npy(np.asfortranarray(IMAGE.astype(">f4"))),
    "nested.json": b"\xef\xbb\xbf" + json.dumps(IMAGE.tolist()).encode(),
    "by-name.json": json.dumps({"x": IMAGE.tolist()}).encode(),
    "tensor.json": json.dumps(tensor("x", IMAGE)).encode(),
    "request.json": json.dumps({"inputs": [tensor("x", IMAGE)]}).encode(),
}
BAD_FILES = {
    "doubles.npy": (npy(IMAGE.astype(float)), "it must be FP32"),
    "cut.npy": (npy(IMAGE)[:-1], "wrong size"),
    "text.npy": (npy(np.array(["a"])), "no array of numbers"),
    "picture.png": (b"\x89PNG", "neither .npy nor JSON"),
    "other.json": (b'{"y": [1]}', "no values for this input"),
}


def test_files(user, server, tmp_path):
    server.client.push_model("net", scaler(2))
    user.open("Try net:1")
    for name, (content, words) in BAD_FILES.items():
        user.attach("Or a .npy", {name: content})
        user.press("Run")
        expect(user.dialog.locator("output")).to_contain_text(words)
    for name, content in FILES.items():
        user.attach("Or a .npy", {name: content})
        user.press("Run")
        expect(user.dialog.locator("output")).to_contain_text(name)
        expect(user.dialog).to_contain_text("0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22 and 12 more")
        if user.device == "mouse" or name == "plain.npy":
            (tmp_path / name).write_bytes(content)
            assert_the_calls_give(user, tmp_path, "scaled", 2 * IMAGE)


def test_every_kind_of_element(user, server):
    net = Net()
    typed = {"int64": "9007199254740993", "bool": "true", "float16": "0.5"}
    outputs = [net.Identity(net.input(np.zeros(1, dtype), dtype, [1])) for dtype in typed]
    server.client.push_model("net", net.file(*outputs))
    user.open("Try net:1")
    for n, value in enumerate(typed.values()):
        user.type(user.dialog.locator(f"[name=values{n}]"), value)
    user.press("Run")
    expect(user.dialog.locator("figure code")).to_have_text(["9007199254740993", "1", "0.5"])


def test_a_name_with_markup_stays_text(user, server, tmp_path):
    server.client.push_model("net", variant(0, 1, HOSTILE))
    user.open("net:1")
    assert user.dialog.locator("bdi").first.text_content() == HOSTILE
    user.close()
    user.open("Try net:1")
    user.type("Values", "0")
    user.press("Run")
    expect(user.dialog).to_contain_text("Answered in")
    output = server.client.model("net")["outputs"][0]["name"]
    assert_the_calls_give(user, tmp_path, output, np.zeros((1, 16, 2, 2)))
    assert user.page.locator("dialog :is(img, script)").count() == 0
    assert user.page.evaluate("window.hit") is None
