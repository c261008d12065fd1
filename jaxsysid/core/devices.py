"""What differs between a CPU and an accelerator: only how the work is cut up, never the result."""

import jax

_ACCELERATOR_FACTOR = 128


def on_cpu() -> bool:
    """Whether programs run on a CPU unless their arrays say otherwise."""
    device = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return getattr(device, "platform", device) == "cpu"


def chunk_values(cached: int) -> int:
    """How many values to work on at once, given how many suit a CPU's cache.

    An accelerator pays microseconds for each step of a loop, so it wants few large ones.
    """
    return cached if on_cpu() else _ACCELERATOR_FACTOR * cached
