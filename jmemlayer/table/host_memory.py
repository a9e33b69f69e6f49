"""How much memory this process may use before Linux kills it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def limit() -> int:
    """The bytes of the host, or the lowest limit of the control groups that hold this process."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_group_limits()])


def _group_limits() -> Iterator[int]:
    groups = re.findall(r"^\d+:(|(?:\w+,)*memory(?:,\w+)*):(.*)$", _text(_PROCESS / "cgroup"), re.M)
    mounts = re.findall(
        r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) ", _text(_PROCESS / "mountinfo"), re.M
    )
    for controllers, group in groups:
        version = "cgroup" if controllers else "cgroup2"
        for root, mount, kind in mounts:
            # A container may have only its own part of the hierarchy mounted.
            if kind != version or not Path(group).is_relative_to(root):
                continue
            below = Path(group).relative_to(root)
            for folder in (Path(mount, each) for each in (below, *below.parents)):
                yield from map(int, re.findall(r"\d+", _text(folder / "memory.max")))
                yield from map(int, re.findall(r"\d+", _text(folder / "memory.limit_in_bytes")))
                # Version 1 also tells of the limits of groups above what is mounted.
                inherited = r"hierarchical_memory_limit (\d+)"
                yield from map(int, re.findall(inherited, _text(folder / "memory.stat")))


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:  # Most groups have only some of these files, and other systems have none.
        return ""
