"""The fast way through long JSON gives what the general parser gives, errors included."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

import packwell as pw
from packwell.wire import json_arrays
from tests.server.samples import tensor
from tests.wire.decoder import SMALL, decode
from tests.wire.test_decoder import arrays, seeded

PADDING = b" " * 100_000  # It makes any text a long one.


def outcome(text):
    try:
        found = decode(text, settings=replace(SMALL, max_json_bytes=1 << 20))
    except pw.Error as error:
        return type(error), str(error).partition(" at line")[0]
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in found.items()}


def test_a_long_plain_request_takes_the_fast_way(monkeypatch):
    monkeypatch.delattr("pydantic_core.from_json")
    x = np.random.default_rng(0).standard_normal((2, 3, 4))
    for data in (x.ravel().tolist(), x.tolist()):
        text = json.dumps({"inputs": [tensor("x", x, data=data, parameters={"a": 1})]})
        np.testing.assert_array_equal(decode(text.encode() + PADDING)["x"], x)


@seeded
@given(arrays)
def test_any_array_flat_or_nested(x):
    for data in (x.ravel().tolist(), x.tolist()):
        text = json.dumps({"inputs": [tensor("x", x, data=data)]}).encode()
        assert outcome(text + PADDING) == outcome(text)


UNUSUAL = """
    [1,2,3,4] [[1,2],[3,4]] [[1,2,3],[4]] [1,[2,3],4] [[1,[2]],[3,4]] [[1,2],3,4] [[1,2,3,4]]
    [1,2,3] [] [[],[]] [1,0,true,0] [1,2,null,4] [1,2,"3",4] [1,2,"NaN",4] [1,2,NaN,4] [1,2,{},4]
    [1,2,3.0,4] [1,2,3.5,4] [1,2,-1,4] [1,2,-0,4] [1,2,300,4] [1,2,1e39,4] [1,2,1e999,4] 7 "text"
    [1,2,18446744073709551615,4] [1,2,18446744073709551616,4] [1,2,3,4,] [1,0,1,0]
    [1,2,3,4],"data":[4,3,2,1]"""


@pytest.mark.parametrize("datatype", ["FP32", "INT8", "UINT8", "INT64", "UINT64", "BOOL"])
@pytest.mark.parametrize("data", UNUSUAL.split())
def test_unusual_data(datatype, data):
    text = f'{{"inputs":[{{"name":"x","shape":[2,2],"datatype":"{datatype}","data":{data}}}]}}'
    assert outcome(text.encode() + PADDING) == outcome(text.encode())


def test_other_documents_are_left_to_the_general_parser():
    for text in (b"[]", b"{}", b'{"inputs": 1}', b'{"inputs": [{"data": [1]}]}'):
        assert json_arrays.parse(text, text.count(b"[")) is None
