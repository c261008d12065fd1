"""Keeping compiled programs from crashing a long session.

XLA gives each CPU program hundreds of memory mappings, and Linux allows a process about 65,000.
The compiler crashes at that limit, which a few hundred fits of different shapes would reach.
"""

import gc
from pathlib import Path

import jax

_LIMIT, _MAPPINGS = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")
_CROWDED = 0.7


def make_room() -> None:
    """Before compiling: if mappings run short, drop JAX's programs, which compile again on use."""
    if _LIMIT.exists() and _MAPPINGS.read_bytes().count(b"\n") > _CROWDED * int(_LIMIT.read_text()):
        jax.clear_caches()
        gc.collect()
