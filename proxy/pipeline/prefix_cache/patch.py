"""Storing the provider's bytes as a patch on the harness's, which every request sends again. No I/O."""

from collections.abc import Iterable, Iterator, Sequence

Chunk = bytes | slice
"""Literal bytes, or a part of the source."""

Segment = tuple[bytes, Iterable[bytes]]
"""A part of the target, and texts in it that probably occur in the source too, in the same order."""

_CHUNK_OVERHEAD_BYTES = 100
# Each miss may search to the end, and a harness that escapes text differently would miss every time.
_MAX_MISS_COUNT = 8
# `bytes.find` preprocesses the full needle, which takes longer than finding a nearby text.
_SEARCH_PREFIX_BYTES = 200


def build_patch(source: bytes, start: int, target: Iterable[Segment]) -> Iterator[Chunk]:
    """Yield the chunks that make up `target`, as slices of `source[start:]` where possible."""
    literals: list[bytes] = []
    miss_count = 0
    for segment, shared_texts in target:
        consumed = 0
        for text in shared_texts:
            if miss_count == _MAX_MISS_COUNT:
                break
            source_offset, segment_offset = _find_text(source, text, start), _find_text(segment, text, consumed)
            if source_offset < 0 or segment_offset < 0:
                miss_count += 1
                continue
            yield b"".join([*literals, segment[consumed:segment_offset]])
            literals, start, consumed = [], source_offset + len(text), segment_offset + len(text)
            yield slice(source_offset, start)
        literals.append(segment[consumed:])
    yield b"".join(literals)


def _find_text(data: bytes, text: bytes, start: int) -> int:
    offset = data.find(text[:_SEARCH_PREFIX_BYTES], start)
    return offset if offset < 0 or data.startswith(text, offset) else data.find(text, offset)


def apply_patch(chunks: Sequence[Chunk], source: memoryview) -> bytes:
    return b"".join([source[chunk] if isinstance(chunk, slice) else chunk for chunk in chunks])


def measure_patch(chunks: Sequence[Chunk]) -> int:
    return sum(len(chunk) for chunk in chunks if isinstance(chunk, bytes)) + _CHUNK_OVERHEAD_BYTES * len(chunks)
