"""How much memory this process may use."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def available_bytes(root: Path = Path("/")) -> int:
    """The machine's, or less where a container or a service's control group sets a limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                limits += _limits(root / "sys/fs/cgroup", group, "memory.max")
            elif "memory" in controllers.split(","):
                limits += _limits(root / "sys/fs/cgroup/memory", group, "memory.limit_in_bytes")
    return min(limits)


def _limits(mount: Path, group: str, name: str) -> list[int]:
    """Of the group and of those above it. In a container, only the top one may be visible."""
    inner = Path(group.lstrip("/"))
    limits = []
    for folder in (inner, *inner.parents):
        with suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int((mount / folder / name).read_text()))
    return limits
