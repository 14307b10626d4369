"""However a stream is split, the framer finds the data that the standard for server-sent events finds."""

import re

from proxy.dialects import sse

TOKENS = ("\n", "\n\n", "\r", "\r\n", "\r\n\r\n", "data:", "data: ", "event: e", ":", " ", "{}", "é🦊", "[DONE]")


def parse_by_specification(stream):
    data = []
    for line in [*re.split(rb"\r\n|\r|\n", stream), b""]:
        if not line:
            yield b"\n".join(data).strip()
            data = []
        elif line.startswith(b"data:"):
            data.append(line[5:])


def frame_chunks(chunks):
    framer = sse.Framer()
    return [event for chunk in chunks for event in framer.feed(chunk)] + [framer.flush()]


def check(choices):
    stream = choices.draw_text(TOKENS, 40).encode()
    events = frame_chunks(choices.split_randomly(stream))
    assert events == frame_chunks([stream])
    assert list(filter(None, map(sse.extract_data, events))) == list(filter(None, parse_by_specification(stream)))
