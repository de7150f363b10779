"""Keys for parameters that are the same on all ranks, though MXNet numbers names per process."""

import functools
import re
from typing import Any

import mxnet as mx

from horovod.common.matching import count_namesakes, subclasses

# Blocks that are not named after their class.
_ALIASES = {"conv", "pool", "rnn", "lstm", "lstmp", "gru"}
_OPERATORS = {name.lower() for name in dir(mx.sym.op)}


def _numbered_words() -> set[str]:
    """MXNet names an unnamed block after its class, and an unnamed symbol after its operator."""
    blocks = {cls.__name__.lower().lstrip("_") for cls in subclasses(mx.gluon.Block)}
    return blocks | _OPERATORS | _ALIASES


def _stem(name: str, words: set[str]) -> str:
    def plain(word: str) -> str:
        stems = [word[:i] for i in range(len(word)) if word[i:].isdigit() and word[:i] in words]
        return stems[-1] if stems else word

    return "_".join(map(plain, name.split("_")))


@functools.cache  # The Module API asks in every step.
def without_numbers(name: str) -> str:
    """Drops the 4 of dense4_weight, and keeps the user's own numbers, as in fc1_weight."""
    return _stem(name, _numbered_words())


def parameter_keys(params: Any) -> dict[str, tuple[str, int, int]]:
    """Each name's stem, and its place among those with that stem: by number, and in the network.

    The two places differ if blocks were made in another order than they were added. Ranks that
    differ in this get different keys, since it is unclear which parameters belong together. Only a
    ParameterDict is in the network's order.
    """
    words = _numbered_words()

    def places(names: list[str]) -> dict[str, tuple[str, int]]:
        return dict(zip(names, count_namesakes(_stem(x, words) for x in names), strict=True))

    by_number = places(sorted(params.keys(), key=lambda x: [*map(int, re.findall(r"\d+", x))]))
    listed = places([*params.keys()]) if isinstance(params, mx.gluon.ParameterDict) else by_number
    return {name: (*by_number[name], listed[name][1]) for name in by_number}
