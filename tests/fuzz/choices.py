"""Turning the fuzzer's bytes into inputs that pass a parser's initial validation."""

import copy

UNEXPECTED_VALUES = (
    None,
    True,
    0,
    1,
    -1,
    2**70,
    1.5,
    "",
    "x",
    "\ud83d",
    [],
    [[]],
    [None],
    ["x"],
    [{}],
    {},
    {"type": "text"},
)


class Choices:
    """Once `data` is exhausted, every draw returns the first option."""

    def __init__(self, data):
        self._bytes = iter(data)

    def draw_integer(self, limit):
        return sum(next(self._bytes, 0) << shift for shift in range(0, (limit - 1).bit_length(), 8)) % limit

    def draw_element(self, options):
        return options[self.draw_integer(len(options))]

    def draw_text(self, tokens, max_count=12):
        """Return `tokens` that are significant to the parser, mixed with arbitrary characters."""
        picks = (self.draw_integer(256) for _ in range(self.draw_integer(max_count + 1)))
        return "".join(tokens[pick % len(tokens)] if pick < 224 else chr(self.draw_integer(256)) for pick in picks)

    def split_randomly(self, sequence):
        offsets = sorted(self.draw_integer(len(sequence) + 1) for _ in range(self.draw_integer(8)))
        return [sequence[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]

    def mutate(self, value):
        """Return a copy of a JSON object or list, with a few members removed, repeated or replaced."""
        value = copy.deepcopy(value)
        for _ in range(self.draw_integer(5)):
            if not (members := list(_iterate_members(value))):
                break
            (container, key), (source, source_key) = self.draw_element(members), self.draw_element(members)
            match self.draw_integer(4):
                case 0:
                    del container[key]
                case 1 if isinstance(container, list):
                    container.insert(key, copy.deepcopy(source[source_key]))
                case 2:
                    container[key] = copy.deepcopy(source[source_key])
                case _:
                    container[key] = copy.deepcopy(self.draw_element(UNEXPECTED_VALUES))
        return value


def _iterate_members(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _iterate_members(container[key])
