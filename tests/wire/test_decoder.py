"""Bytes to arrays and back, without a server."""

import contextlib
import gzip
import json
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import packwell as pw
from packwell.server.settings import Settings
from packwell.wire import npy, tensors
from packwell.wire.compression import choose_coding, compress
from packwell.wire.datatypes import DTYPES
from tests.server import samples
from tests.wire.decoder import decode

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
arrays = hnp.arrays(st.sampled_from([*DTYPES.values()]), hnp.array_shapes(min_dims=0, min_side=0))


def one(shape, datatype, data, **more):
    tensor = {"name": "x", "shape": shape, "datatype": datatype, "data": data, **more}
    return decode(json.dumps({"inputs": [tensor]}).encode())["x"]


def npy_with_header(header, data=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode("latin-1") + data


@seeded
@given(st.lists(st.tuples(arrays, st.booleans()), max_size=3), st.sampled_from(["", "gzip"]))
def test_what_is_encoded_decodes_to_the_same(items, coding):
    sent = {f"t{index}": array for index, (array, _) in enumerate(items)}
    binary = [name for name, (_, is_binary) in zip(sent, items, strict=True) if is_binary]
    message = tensors.encode({}, "inputs", sent, binary)
    content = compress(message.chunks, coding) if coding else b"".join(message.chunks)
    found = decode(content, message.json_length, coding, piece=7)
    assert list(found) == list(sent)
    for name, array in sent.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
        assert found[name].flags.aligned
        assert name not in binary or found[name].tobytes() == array.tobytes()


@seeded
@given(arrays, st.sampled_from("CF"), st.sampled_from("<>"))
def test_npy_in_any_order_of_axes_and_bytes(array, order, byte_order):
    saved = samples.npy(array.astype(array.dtype.newbyteorder(byte_order), order=order))
    found = decode(saved, piece=5)["input"]
    np.testing.assert_array_equal(found, array, strict=True)
    assert b"".join(npy.encode(found)) == samples.npy(array)


@settings(seeded, max_examples=300)
@given(st.sampled_from(["json", "binary", "npy"]), st.data())
def test_damaged_bodies_decode_or_are_refused(form, data):
    message = tensors.encode({}, "inputs", {"x": samples.OUTPUT}, ["x"] if form == "binary" else [])
    content = bytearray(samples.npy(samples.OUTPUT) if form == "npy" else b"".join(message.chunks))
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        tokens = st.sampled_from([b"-", b"[", b"null", b"9" * 30, b"1e999", b'"', b"True", b""])
        content[start : start + data.draw(st.integers(0, 2))] = data.draw(tokens | st.binary())
    with contextlib.suppress(pw.Error):
        for array in decode(bytes(content), message.json_length).values():
            assert array.nbytes <= 8 * len(content)


@pytest.mark.parametrize(
    ("shape", "datatype", "data", "expected"),
    [
        ([2, 2], "FP32", [[1, 2.5], [3, 4]], [[1, 2.5], [3, 4]]),
        ([1, 2, 2, 1], "INT8", [[1, 2], [3, 4]], [[[[1], [2]], [[3], [4]]]]),
        ([], "INT64", 2**63 - 1, 2**63 - 1),
        ([], "FP64", [0.1], 0.1),
        ([1.0, "2"], "FP32", [1, 2], [[1, 2]]),
        ([0, 3], "FP32", [], np.empty((0, 3))),
        ([1], "FP16", [1.5], [1.5]),
        ([1], "UINT64", [2**64 - 1], [2**64 - 1]),
        ([2], "INT32", [1.0, -2e3], [1, -2000]),
        ([3], "BOOL", [True, 0, 1], [True, False, True]),
        ([3], "FP32", ["NaN", "Infinity", "-Infinity"], [np.nan, np.inf, -np.inf]),
        ([3], "FP16", [np.nan, np.inf, -np.inf], [np.nan, np.inf, -np.inf]),
    ],
)
def test_json_as_people_write_it(shape, datatype, data, expected):
    expected = np.array(expected, DTYPES[datatype])
    np.testing.assert_array_equal(one(shape, datatype, data), expected, strict=True)


@pytest.mark.parametrize(
    ("shape", "datatype", "data", "words"),
    [
        (
            [1],
            "UINT8",
            [256],
            "tensor 'x': data holds 256; UINT8 takes whole numbers from 0 to 255",
        ),
        ([1], "UINT64", [-1], "holds -1"),
        ([1], "INT64", [2.0**63], "holds 9.2"),
        ([1], "INT32", [1.5], "holds 1.5"),
        ([1], "INT32", [np.nan], "holds nan"),
        ([1], "INT32", ["1"], "holds '1'"),
        ([1], "INT32", [True], "holds True"),
        ([1], "BOOL", [2], "true and false"),
        ([2], "FP16", ["Infinity", 70000], "holds 70000; FP16 ends at 65504"),
        ([1], "FP64", [10**400], "FP64 ends at"),
        ([1], "FP32", ["1.5"], "holds '1.5'"),
        ([1], "FP32", [None], "holds None"),
        ([1], "FP32", [{}], "holds {}"),
        ([3], "FP32", [1, 2], "2 values; shape \\[3\\] needs 3"),
        ([3], "FP32", [[1, 2], [3]], "ragged"),
        ([3], "FP32", [[1, 2], 3], "ragged"),
        ([2, 3], "FP32", [[1, 2], [3, 4], [5, 6]], "nested as \\[3, 2\\]"),
        ([1], "float32", [1], "'float32'; it must be one of BOOL"),
        ([-1], "FP32", [1], "inputs\\[0\\].shape\\[0\\] is -1"),
        ([1] * 17, "FP32", [1], "at most 16"),
        ([1], "FP32", None, "exactly one of data and"),
    ],
)
def test_json_that_is_refused_with_its_cause(shape, datatype, data, words):
    with pytest.raises(pw.InvalidParameter, match=words):
        one(shape, datatype, data)


@pytest.mark.parametrize("shape", [[2**40], [2**32, 2**32], [0, 2**70], [10**4000] * 16])
def test_an_oversized_shape_is_too_large(shape):
    with pytest.raises(pw.TooLarge, match="past the limit"):
        one(shape, "FP32", [])


@pytest.mark.parametrize(
    ("change", "extra_length", "words"),
    [
        (lambda body: body + b"x", 0, "1 bytes that belong to no tensor"),
        (lambda body: body[:-1], 0, "takes 8 bytes, and 7 are left"),
        (lambda body: body.replace(b'size": 8', b'size": 4'), 0, "binary_data_size is 4"),
        (lambda body: body, 100, "the body has only"),
        (lambda body: body, -1, "not valid JSON"),
    ],
)
def test_binary_lengths_must_add_up(change, extra_length, words):
    request = samples.binary_request(samples.INPUT)
    length = int(request["headers"][samples.JSON_LENGTH]) + extra_length
    with pytest.raises(pw.InvalidParameter, match=words):
        decode(change(request["content"]), length)


@pytest.mark.parametrize("count", [1, 8, 5000])
@pytest.mark.parametrize("coding", ["", "gzip"])
def test_the_first_binary_tensor_is_aligned_and_not_copied(count, coding):
    sent = np.arange(count, dtype=np.float32)
    for length in range(1, 65):  # The JSON ends at every offset, so chance cannot pass it.
        request = samples.binary_request(sent, name := "x" * length)
        content = gzip.compress(request["content"]) if coding else request["content"]
        array = decode(content, request["headers"][samples.JSON_LENGTH], coding)[name]
        assert array.ctypes.data % 64 == 0
        assert not array.flags.owndata
        np.testing.assert_array_equal(array, sent)


@pytest.mark.parametrize(
    "content",
    [
        samples.npy(samples.INPUT)[:-1],
        samples.npy(samples.INPUT) + b"\0",
        samples.npy(samples.INPUT)[:20],
        samples.npy(np.array([{}], object)),
        samples.npy(np.zeros(1, np.complex64)),
        samples.npy(np.zeros(1, np.longdouble)),
        samples.npy(np.zeros(1, [("a", "f4")])),
        npy_with_header("{'descr': '<f4', 'fortran_order': False, 'shape': (-1, -1)}", b"1234"),
        npy_with_header("{'descr': '<f4', 'fortran_order': False, 'shape': (True,)}", b"1234"),
        npy_with_header("(" * 900),
        npy_with_header("-" * 900 + "1"),
        npy_with_header("{[]: 1}"),
    ],
    ids=lambda _: "",
)
def test_a_bad_npy_file_is_refused(content):
    with pytest.raises(pw.InvalidParameter, match=r"\.npy file"):
        decode(content)


def test_gzip_of_several_members_and_deflate():
    content = samples.npy(np.zeros(3 << 18, np.float32))
    big = Settings()
    for coding, packed in [
        ("gzip", gzip.compress(content[:50]) + gzip.compress(content[50:])),
        ("Deflate", zlib.compress(content)),
    ]:
        assert decode(packed, coding=coding, settings=big)["input"].shape == (3 << 18,)
        with pytest.raises(pw.InvalidParameter, match="cut short"):
            decode(packed[:-4], coding=coding, settings=big)


def test_only_a_single_named_coding_asks_for_compression():
    offers = ("gzip", "deflate", "gzip, deflate, br", "identity", "gzip;q=0", "")
    assert [choose_coding(offer) for offer in offers] == ["gzip", "deflate", *[None] * 4]


@pytest.mark.parametrize("form", ["flat", "nested", "binary", "gzip", "npy"])
def test_memory_is_linear_at_ten_times_the_size(form):
    def peak(rows):
        array = np.random.default_rng(0).random((rows, 100), np.float32)
        message = tensors.encode({}, "inputs", {"x": array}, [] if form == "flat" else ["x"])
        content, length = b"".join(message.chunks), message.json_length
        if form == "nested":
            nested = samples.tensor("x", array, data=array.tolist())
            content, length = json.dumps({"inputs": [nested]}).encode(), None
        elif form == "npy":
            content, length = samples.npy(array), None
        coding = "gzip" if form == "gzip" else ""
        content = gzip.compress(content, 1) if coding else content
        tracemalloc.start()
        try:
            decode(content, length, coding, Settings(), piece=4096)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) < 11 * peak(100)
