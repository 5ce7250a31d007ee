"""Reading a long array in blocks gives what the general parser gives, and takes what it counts."""

import json
import random

import numpy as np
import pytest
from hypothesis import given

import packwell as pw
from packwell.server import Settings
from packwell.wire import json_arrays, tensors
from packwell.wire.documents import loads
from tests.server.fuzzing import ROUNDS, capped, damaged
from tests.server.samples import tensor
from tests.wire.decoder import Request, decode
from tests.wire.test_decoder import arrays, seeded


def request(data, shape=(2, 2), datatype="FP32", more=""):
    fields = f'"name":"x","shape":{list(shape)},"datatype":"{datatype}","data":{data}{more}'
    return f'{{"inputs":[{{{fields}}}]}}'.encode("latin-1")


def outcome(text):
    try:
        found = decode(text, settings=Settings())
    except pw.Error as error:
        return type(error)
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in found.items()}


def assert_both_ways_agree(text, block_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_arrays, "find", lambda _: [])
        expected = outcome(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_arrays, "_SHORTEST_BYTES", 1)
        patch.setattr(json_arrays, "BLOCK_BYTES", block_bytes)
        assert outcome(text + b" " * 5000) == expected, text


@seeded
@given(arrays)
def test_any_array_flat_or_nested(x):
    for data in (x.ravel().tolist(), x.tolist()):
        for block_bytes in (64, 1 << 17):
            text = json.dumps({"inputs": [tensor("x", x, data=data)]}).encode()
            assert_both_ways_agree(text, block_bytes)


UNUSUAL = """
    [1,2,3,4] [[1,2],[3,4]] [[1,2,3],[4]] [1,[2,3],4] [[1,[2]],[3,4]] [[1,2],3,4] [[1,2,3,4]]
    [1,2,3] [] [[],[]] [1,0,true,0] [1,2,null,4] [1,2,"3",4] [1,2,"NaN",4] [1,2,NaN,4] [1,2,{},4]
    [1,2,3.0,4] [1,2,3.5,4] [1,2,-1,4] [1,2,-0,4] [1,2,300,4] [1,2,1e39,4] [1,2,1e999,4] 7 "text"
    [1,2,18446744073709551615,4] [1,2,18446744073709551616,4] [1,2,3,4,] [1,0,1,0] [1,2,7e4,4]
    [[1,2],3[,4]] [[1,]2,[3,4]] [[1],[2],[],[4]] [[1,2],"[,]"] [[-Infinity,1],["NaN",2]]
    [1,2,3,4],"data":[4,3,2,1] [[1,2],[3,4]],"a]":1 [1,2,3,4],"parameters":{"data":[{"a":[1]}]}"""


@pytest.mark.parametrize("datatype", ["FP32", "FP16", "INT8", "UINT8", "INT64", "UINT64", "BOOL"])
def test_unusual_data(datatype):
    for data in UNUSUAL.split():
        assert_both_ways_agree(request(data, datatype=datatype), 1 << 17)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_damaged_arrays(rounds):
    generator = random.Random(0)
    tokens = [b"[", b"]", b",", b"[]", b"],[", b'"', b":", b"}", b" ", b"1", b"NaN", b'"data":[']
    for _ in range(rounds):
        shape = [generator.randrange(1, 5) for _ in range(generator.randrange(1, 5))]
        sound = json.dumps(np.arange(np.prod(shape)).reshape(shape).tolist()).encode()
        if len(data := damaged(sound, generator, tokens)) < len(sound) + 10:
            assert_both_ways_agree(request(data.decode("latin-1"), shape), 40)


@pytest.mark.parametrize("escape", ["\\u005b", "["])
def test_a_bracket_in_a_parameter_does_not_hide_ragged_data(escape):
    more = f',"parameters":{{"note":"{escape}"}}'
    with pytest.raises(pw.InvalidParameter, match="ragged"):
        decode(request("[1," + " " * 6000 + "[2]]", [2], more=more))


def test_a_long_array_under_another_data_key_is_left_as_it_is():
    values = list(range(2000))
    text = request(values, [2000], more=f',"parameters":{{"data":{values}}}')
    (found,) = loads(text, Request).inputs
    assert found.parameters == {"data": values}
    assert decode(text)["x"].tolist() == values


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("unit", "shape", "datatype"),
    [
        ("1", [], "FP64"),
        ("[0.5]", [1], "FP32"),
        ("true", [], "BOOL"),
        ("Infinity", [], "FP16"),
        ("[[1.0,2.0]]", [1, 2], "INT32"),
    ],
)
def test_a_long_tensor_takes_no_more_than_was_counted(unit, shape, datatype):
    count = 400_000
    text = request(f"[{','.join([unit] * count)}]", [count, *shape], datatype)
    with capped(len(text), uncounted_bytes=1 << 23) as reserve:
        inputs = loads(text, Request, reserve).inputs
        x = tensors.decode(inputs, memoryview(b""), 1 << 28, reserve)["x"]
    np.testing.assert_array_equal(x, np.broadcast_to(json.loads(unit), [count, *shape]))


@pytest.mark.parametrize(
    "value",
    [
        json.dumps([[]] * 100_000),
        json.dumps([{"a": 0.5}] * 50_000),
        json.dumps(["ab"] * 200_000),
        json.dumps("x" * 2_000_000 + "\U0001f600"),
    ],
    ids=["lists", "objects", "strings", "a wide string"],
)
def test_any_other_value_takes_no_more_than_was_counted(value):
    text = request("[1,2,3,4]", more=f',"parameters":{{"value":{value}}}')
    with capped(len(text), uncounted_bytes=1 << 16) as reserve:
        assert len(loads(text, Request, reserve).inputs) == 1


def test_many_faults_are_counted_and_not_described():
    text = json.dumps({f"key{number}": 0 for number in range(60_000)}).encode()
    with capped(len(text)) as reserve, pytest.raises(pw.InvalidParameter, match="60001 unknown"):
        loads(text, Request, reserve)


@pytest.mark.parametrize("bulk", ['"id":"%s\N{GRINNING FACE}"', '"parameters":{"%s":1}'])
def test_a_long_text_outside_the_data_is_refused_unparsed(bulk):
    text = '{"inputs":[],' + bulk % ("a" * 9_000_000) + "}"
    with pytest.raises(pw.TooLarge, match="besides its inputs' data, the JSON is longer"):
        loads(text.encode(), Request)
