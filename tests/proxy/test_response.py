"""Reading a provider's HTTP response, wherever its bytes are split."""

import gzip
import zlib
from compression import zstd
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.upstream.compression import MAX_CHUNK_BYTES
from proxy.upstream.response import InvalidResponse, Response

HEAD = b"HTTP/1.1 200 OK\r\n"
ENCODERS = {
    "identity": b"".join,
    "gzip": lambda parts: b"".join(map(gzip.compress, parts)),
    "zstd": lambda parts: b"".join(map(zstd.compress, parts)),
    "deflate": lambda parts: zlib.compress(b"".join(parts)),
    "Deflate": lambda parts: zlib.compress(b"".join(parts), wbits=-zlib.MAX_WBITS),
}
FRAMINGS = {
    "length": lambda body: b"Content-Length: %d\r\n\r\n%b" % (len(body), body),
    "chunks": lambda body: b"Transfer-Encoding: chunked\r\n\r\n%x \r\n%b\r\n0\r\nLate: 1\r\n\r\n" % (len(body), body),
    "close": lambda body: b"\r\n" + body,
}


def parse_response(*chunks, method="POST"):
    response, body = Response(method), b""
    for chunk in chunks:
        had_headers = response.status
        response.feed(chunk)
        if response.status and not had_headers:
            response.decompress()
        body += b"".join(iter(response.read, b"")) if response.status else b""
    response.feed_eof()
    return response, body


@given(
    st.lists(st.binary(min_size=1), min_size=1, max_size=3),
    st.sampled_from(list(ENCODERS)),
    st.sampled_from(list(FRAMINGS)),
    st.lists(st.integers(0, 300)),
)
def test_no_split_changes_a_response(parts, encoding, framing, split_offsets):
    early_hints = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
    headers = b"Empty:\r\nOdd: a\0b\r\nTwice: 1 \r\nTwice: \xc3\xa9\nContent-Encoding: %b\r\n" % encoding.encode()
    wire = early_hints + HEAD + headers + FRAMINGS[framing](ENCODERS[encoding](parts))
    response, body = parse_response(*(wire[start:end] for start, end in pairwise([0, *sorted(split_offsets), None])))
    assert (response.status, response.is_complete, body) == (200, True, b"".join(parts))
    assert list(response.headers.items())[:3] == [("Empty", ""), ("Twice", "1"), ("Twice", "é")]
    assert "Late" not in response.headers
    assert response.keep_alive == (framing != "close")


@pytest.mark.parametrize("framing", ["length", "chunks"])
def test_a_response_truncated_at_any_offset_is_incomplete(framing):
    wire = HEAD + FRAMINGS[framing](b"hello")
    assert [end for end in range(len(wire) + 1) if parse_response(wire[:end])[0].is_complete] == [len(wire)]


@pytest.mark.parametrize("extra_bytes", [b"junk", HEAD + FRAMINGS["length"](b"other")])
def test_bytes_after_a_response_are_ignored_and_disable_keep_alive(extra_bytes):
    response, body = parse_response(HEAD + FRAMINGS["length"](b"own") + extra_bytes)
    assert (body, response.is_complete, response.keep_alive) == (b"own", True, False)


def test_a_response_to_head_has_no_body_even_if_one_is_sent():
    response, body = parse_response(HEAD + FRAMINGS["length"](b"own"), method="HEAD")
    assert (body, response.is_complete) == (b"", True)


def test_an_upgrade_header_does_not_switch_protocols():
    assert parse_response(HEAD + b"Upgrade: h2\r\nConnection: Upgrade\r\n" + FRAMINGS["length"](b"own"))[1] == b"own"


@pytest.mark.parametrize("start", [HEAD, HEAD + b"Transfer-Encoding: chunked\r\n\r\n0\r\n"])
def test_headers_and_trailers_have_a_size_limit(start):
    with pytest.raises(InvalidResponse):
        parse_response(start + b"Endless: ", *[b"x" * 100_000] * 11)


@pytest.mark.parametrize("encoding", ["gzip", "zstd", "deflate"])
@pytest.mark.parametrize("size", [4 * MAX_CHUNK_BYTES, 4 * MAX_CHUNK_BYTES + 1])
def test_a_compressed_body_is_decoded_in_bounded_chunks(encoding, size):
    response = Response("POST")
    body = ENCODERS[encoding]([bytes(size), b"end"])
    response.feed(HEAD + b"Content-Encoding: %b\r\n" % encoding.encode() + FRAMINGS["length"](body))
    response.decompress()
    chunks = [response.read()]
    assert not response.is_exhausted
    chunks += iter(response.read, b"")
    assert (max(map(len, chunks)), b"".join(chunks), response.is_exhausted) == (
        MAX_CHUNK_BYTES,
        bytes(size) + b"end",
        True,
    )
