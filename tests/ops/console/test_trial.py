"""Trying a model on tensors in the console, and running the calls that it writes."""

import io
import json
import sys

import numpy as np
import pytest

from tests.graph.models import Net
from tests.ops.browser import expect
from tests.ops.console.user import HOSTILE, assert_in_view, assert_markup_stays_text, variant
from tests.ops.support import run, shell_environment
from tests.server.samples import IMAGE, npy, scaler, tensor
from tests.support.encoder import Encoder
from tests.tasks.folders import encoded, photo

pytestmark = pytest.mark.cluster

PIXELS = "(c) => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"


def assert_the_calls_give(user, folder, name, expected):
    curl, python = user.written_calls()
    for file in user.dialog.locator("output details button").all_text_contents():
        user.save(file, folder)
    options = {"cwd": folder, "env": shell_environment()}
    printed = run("sh", "-c", curl, **options)
    outputs = json.loads(printed or (folder / "answer.json").read_text())["outputs"]
    assert len(printed) < 50_000
    (found,) = (each for each in outputs if each["name"] == name)
    np.testing.assert_array_equal(np.reshape(found["data"], found["shape"]), expected)
    printing = f"\nprint(outputs[{name!r}].tolist())"
    found = json.loads(run(sys.executable, "-c", python + printing, **options).splitlines()[-1])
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


def npz(*arrays, save=np.savez, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


FILES = {
    "lone.npz": npz(other=IMAGE),
    "plain.npy": npy(IMAGE),
    "doubles.npy": npy(IMAGE.astype(float)),
    "columns big-endian.npy": npy(np.asfortranarray(IMAGE.astype(">f4"))),
    "nested.json": b"\xef\xbb\xbf" + json.dumps(IMAGE.tolist()).encode(),
    "by-name.json": json.dumps({"x": IMAGE.tolist()}).encode(),
    "tensor.json": json.dumps(tensor("x", IMAGE)).encode(),
    "request.json": json.dumps({"inputs": [tensor("x", IMAGE)]}).encode(),
}
BAD_FILES = {
    "cut.npy": (npy(IMAGE)[:-1], "wrong size"),
    "text.npy": (npy(np.array(["a"])), "no array of numbers"),
    "picture.png": (b"\x89PNG", "cannot be read as a picture"),
    "notes.txt": (b"Hello", "no .npy, .npz or JSON file"),
    "cut.npz": (npz(x=IMAGE)[:-9], "no whole .npz file"),
    "other.json": (b'{"y": [1]}', "no values for x"),
}


def test_files(user, server, tmp_path):
    server.client.push_model("net", scaler(2))
    user.open("Try net:1")
    for name, (content, words) in BAD_FILES.items():
        user.attach("Or a picture", {name: content})
        expect(user.dialog.locator(".tensor .alarm")).to_contain_text(f"{name} is not used")
        expect(user.dialog.locator(".tensor .alarm")).to_contain_text(words)
    user.attach("Or a picture", {"integers.npy": npy(IMAGE.astype(int))})
    user.run("it must be FP32")
    for name, content in FILES.items():
        user.attach("Or a picture", {name: content})
        expect(user.dialog.locator(".tensor")).to_contain_text(f"From {name}")
        user.run(name, "0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22 and 12 more")
        if user.device == "mouse" or name == "plain.npy":
            (tmp_path / name).write_bytes(content)
            assert_the_calls_give(user, tmp_path, "scaled", 2 * IMAGE)

    # What is shown is what runs.
    expect(user.field("Shape")).to_have_value(", ".join(map(str, IMAGE.shape)))
    expect(user.field("Values")).to_have_count(0)
    user.press("Clear")
    user.type("Values", "7")
    user.run("14, 14, 14")
    assert_the_calls_give(user, tmp_path, "scaled", np.full((1, 3, 224, 224), 14))


A, B = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
ALL_INPUTS = {
    "named.npz": npz(b=B, a=A, save=np.savez_compressed),
    "in order.npz": npz(A, B),
    "named.json": json.dumps({"a": A.tolist(), "b": B.tolist()}).encode(),
    "request.json": json.dumps({"inputs": [tensor("b", B), tensor("a", A)]}).encode(),
}


def test_one_file_fills_every_input(user, server, tmp_path):
    net = Net()
    a, b = (net.input(A, name, ["n", "m"]) for name in "ab")
    output = server.client.push_model("net", net.file(net.Sub(a, net.Add(b, b))))["outputs"][0]
    user.open("Try net:1")
    for name, content in ALL_INPUTS.items():
        user.attach("Or a .npy", {name: content})
        expect(user.dialog.locator(".tensor [role=status]")).to_contain_text([name, name])
        user.run("-12, -13, -14, -15, -16, -17")
        (tmp_path / name).write_bytes(content)
        assert_the_calls_give(user, tmp_path, output["name"], A - 2 * B)


def test_a_picture_goes_in_and_its_enlargement_is_beside_it(user, server, tmp_path):
    net, picture = Net(), photo(96, 64)
    x = net.input(IMAGE, "x", ["n", 3, "h", "w"])
    larger = net.Resize(x, "", np.float32([1, 1, 2, 2]), mode="nearest")
    output = server.client.push_model("net", net.file(larger))["outputs"][0]["name"]
    planes = np.asarray(picture).transpose(2, 0, 1)[None].repeat(2, 2).repeat(2, 3)
    user.open("Try net:1")
    user.attach("Or a picture", {"my photo.png": encoded(picture)})
    expect(user.field("Shape")).to_have_value("1, 3, 64, 96")
    user.run("Input, 96 \u00d7 64", "Output, 192 \u00d7 128")
    small, large = (each.bounding_box() for each in user.dialog.locator("canvas").all())
    assert small["y"] == large["y"] and large["width"] == pytest.approx(2 * small["width"], abs=1)
    assert large["width"] == 192 or user.device == "phone"
    saved = np.load(user.save(f"Save {output}.npy", tmp_path))
    np.testing.assert_allclose(saved, planes / 255, rtol=1e-6)
    assert_the_calls_give(user, tmp_path, output, saved)

    user.choose("Its pixels become", "imagenet")
    user.choose("Blue first", True)
    user.run()
    mean, deviation = np.reshape([0.485, 0.456, 0.406, 0.229, 0.224, 0.225], (2, 3, 1, 1))
    expected = ((planes / 255 - mean) / deviation)[:, ::-1]
    np.testing.assert_allclose(np.load(user.save(f"Save {output}.npy", tmp_path)), expected, 1e-6)

    user.attach("Or a picture", {"odd.png": encoded(photo(640, 427))})
    expect(user.field("Shape")).to_have_value("1, 3, 416, 640")
    user.type("Shape", "1, 3, 10, 20")
    user.attach("Or a picture", {"last.png": encoded(picture)})
    user.run("Input, 20 \u00d7 10")


def test_the_best_of_many_scores_are_shown_and_in_view(user, server, tmp_path):
    net, scores = Net(), np.random.default_rng(0).permutation(1000).astype(np.float32)[None]
    inputs = [net.input(np.zeros((1, 1), np.float32), name, [1, 1]) for name in "abcd"]
    output = server.client.push_model("net", net.file(net.Add(net.Max(*inputs), scores)))
    if user.device != "phone":
        user.page.set_viewport_size({"width": 1366, "height": 650})
    user.open("Try net:1")
    best = np.argsort(-scores[0])[:5]
    user.run("The highest are at " + ", ".join(f"{n} ({scores[0, n]:.0f})" for n in best))
    assert_in_view(user.dialog.locator("output figure > p").first)
    saved = user.save(f"Save {output['outputs'][0]['name']}.npy", tmp_path)
    np.testing.assert_array_equal(np.load(saved), scores)


def test_every_kind_of_element(user, server):
    net = Net()
    typed = {"int64": "9007199254740993", "bool": "true", "float16": "0.5"}
    outputs = [net.Identity(net.input(np.zeros(1, dtype), dtype, [1])) for dtype in typed]
    server.client.push_model("net", net.file(*outputs))
    user.open("Try net:1")
    for n, value in enumerate(typed.values()):
        user.type(user.dialog.locator("[name=values]").nth(n), value)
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
    assert_markup_stays_text(user)
