"""Which of a run's saved states are kept: more of the recent ones, and fewer of the old."""

from collections.abc import Mapping, Sequence

MINUTE, HOUR, DAY = 60, 3600, 86_400


def first_of_periods[T](times: Mapping[T, float], periods: Sequence[tuple[int, int]]) -> set[T]:
    """For each `(seconds, count)`, the first state of each of the last `count` such periods.

    `times` is in order of writing. Periods in which nothing was saved do not count, so a trainer
    that was idle or stopped for a week still has its history.
    """
    kept: set[T] = set()
    for seconds, count in periods:
        firsts: dict[float, T] = {}
        for state, time in times.items():
            firsts.setdefault(time // seconds, state)
        kept.update(list(firsts.values())[-count:])
    return kept
