"""The reference ranker's served NE on logs whose truth is known. It times nothing.

    python benchmarks/quality.py [WORD ...]

It runs the cases whose names have any of the words, or else all of them.
"""

import dataclasses
import functools
import itertools
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from jmemlayer.trainers.synthetic import Feed
from support import known_logs
from support.quality import trained


def served_ne(data):
    return trained(data).ne


def cases(folder):
    """Each case's name, and a function that gives its NE and the NE to hold that against."""
    feed = Feed().write(folder)
    plain = functools.cache(lambda: served_ne(feed))

    def noise(place, kind):
        return served_ne(known_logs.with_noise(feed, place, kind)), plain()

    def known(make, *arguments, **options):
        log = make(folder / "known", *arguments, **options)
        return served_ne(log.data), log.best_ne

    yield "always-on, against none", lambda: (plain(), served_ne(without_always_on(feed)))
    for place, kind in itertools.product(known_logs.PLACES, ("categories", "numbers")):
        yield f"noise: {place}, {kind}", functools.partial(noise, place, kind)
    vectors = functools.partial(known, known_logs.vectors)
    for deciding, width in itertools.product(("item", "user ID", "user vector"), (16, 384, 4096)):
        yield f"vector: {deciding}, {width}", functools.partial(vectors, deciding, width)
    yield "vector: context, 384", functools.partial(vectors, "context", 384)
    for width in (384, 4096):
        name = f"vector of independent elements: {width}"
        yield name, functools.partial(vectors, "item", width, factors=width)
    yield "titles", functools.partial(known, known_logs.titles)


def without_always_on(data):
    return dataclasses.replace(data, always_on=())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, measure in cases(Path(scratch)):
            if any(word in name for word in sys.argv[1:] or [""]):
                ours, reference = measure()
                excess = 100 * (ours / reference - 1)
                print(f"{name:42} {ours:.4f} against {reference:.4f}: {excess:+.2f}%", flush=True)
