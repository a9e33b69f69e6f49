"""Prints, for each group of benchmarks, how each side compares with the first."""

import gc
import itertools

import pytest


@pytest.fixture(autouse=True)
def _free_the_last_tables():
    gc.collect()  # Gigabytes hang on reference cycles, which the collector is slow to notice.


def pytest_terminal_summary(terminalreporter, config):
    timed = [b for b in config._benchmarksession.benchmarks if b.stats and "side" in b.extra_info]
    if timed:
        terminalreporter.section("medians, and each as a multiple of the first")
    for name, group in itertools.groupby(sorted(timed, key=lambda b: b.group), lambda b: b.group):
        group = list(group)
        cells = [
            f"{b.extra_info['side']} {b.stats.median * 1e6:,.0f} us"
            f" ({b.stats.median * 1e9 / b.extra_info['ids']:,.0f} ns an ID)"
            + (f" {b.stats.median / group[0].stats.median:.2f}x" if b is not group[0] else "")
            for b in group
        ]
        terminalreporter.write_line(f"{name:58} {' | '.join(cells)}")
