"""The reader of forms, against what httpx writes, and under seeded fuzzing."""

import random

import httpx
import pytest

import packwell as pw
from packwell.wire import multipart
from tests.server.fuzzing import ROUNDS, capped, damaged

TOKENS = [b"\r\n", b"\r\n\r\n", b"--", b"\r\n--edge", b"\r\n--edg", b'"', b";", b"\\", b"\xff"]
PART = b'--edge\r\nContent-Disposition: form-data; name="a"\r\n\r\nx\r\n'


def read(body, content_type="multipart/form-data; boundary=edge"):
    parts = multipart.parts(memoryview(body), multipart.boundary_of(content_type))
    return [(part.name, part.filename, part.content) for part in parts]


@pytest.mark.parametrize("rounds", ROUNDS)
def test_a_form_is_read_whole_and_a_damaged_one_is_read_or_refused(rounds):
    generator, accepted = random.Random(0), 0
    headers = {"content-type": "multipart/form-data; boundary=edge"}
    harmless = [token for token in TOKENS if token != b"\r\n--edge"]
    for _ in range(rounds):
        sent = [
            (f"field;{n}", f"a b/{n}.bin", b"".join(generator.choices(harmless, k=3 * n)))
            for n in range(generator.randrange(1, 5))
        ]
        files = [(name, (filename, content)) for name, filename, content in sent]
        body = httpx.Request("PUT", "http://localhost", headers=headers, files=files).read()
        assert read(body) == sent
        body = damaged(body, generator, TOKENS)
        with capped(len(body), uncounted_bytes=1 << 20):
            try:
                found = read(body)
            except pw.InvalidParameter:
                continue
        for _, _, content in found:
            assert b"\r\n\r\n%b\r\n--edge" % content in body
            assert b"\r\n--edge" not in bytes(content)
        accepted += 1
    assert rounds / 20 < accepted < rounds


def test_a_boundary_is_found_across_the_end_of_a_search_window():
    for length in range((1 << 18) - 60, (1 << 18) - 30):
        body = PART.replace(b"\nx", b"\n" + bytes(length)) + b"--edge--"
        assert read(body) == [("a", "", bytes(length))]


def test_a_preamble_padding_and_a_quoted_boundary():
    body = b"preamble\r\n" + PART.replace(b"edge", b"a b \t") + b"--a b--\r\nepilogue"
    assert read(body, 'multipart/form-data; charset=utf-8; Boundary="a b"') == [("a", "", b"x")]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (PART * 33 + b"--edge--", "more than 32 parts"),
        (PART, "ends before its last boundary"),
        (PART.replace(b"\r\n\r\n", b"\r\nA: b" * 1000 + b"\r\n\r\n") + b"--edge--", "4096 bytes"),
        (PART.replace(b"name", b"other") + b"--edge--", "with a name"),
        (PART + PART.replace(b"edge", b"edges") + b"--edge--", "holds the boundary"),
    ],
    ids=lambda _: "",
)
def test_a_form_that_is_refused(body, words):
    with pytest.raises(pw.InvalidParameter, match=words):
        read(body)
