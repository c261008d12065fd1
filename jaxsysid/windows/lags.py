"""Lag sums `sum_t z[t] z[t + lag]'` of a long record, read in chunks that stay in the cache."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core.devices import chunk_values
from ..core.linalg import transposed
from ..core.routes import any_in_batch

Reader = Callable[[Int[Array, "*shape"]], Float[Array, "*shape channels"]]

_DIRECT_LAGS = 6  # Up to here, one plain product beats the Fourier transform.
_MANY_CHANNELS = 32  # From here on, the products take longer than the reading.
_CHUNK_VALUES = 2**18


def sum_over_chunks(
    part: Callable[[Int[Array, " rows"]], PyTree], size: int, rows: int, used: Array | None = None
) -> PyTree:
    """Sum `part(indices)` over consecutive chunks of `rows` indices that cover `size`.

    Chunks from index `used` on must be worth zero, and are skipped.
    """
    index = jnp.arange(rows, dtype=jnp.int32)
    if size <= rows:
        return part(index)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, index))

    @jax.checkpoint  # A gradient reads each chunk again instead of storing them all.
    def add(total: PyTree, start: Array) -> PyTree:
        return jax.tree.map(jnp.add, total, part(start + index))

    def step(total: PyTree, start: Array) -> tuple[PyTree, None]:
        if used is None:
            return add(total, start), None
        return lax.cond(any_in_batch(start < used), add, lambda same, _: same, total, start), None

    return lax.scan(step, zero, jnp.arange(0, size, rows, dtype=jnp.int32))[0]


def chunk_rows(size: int, width: int, least: int = 256) -> int:
    """How many of `size` rows of `width` values to read at once, in equal chunks."""
    chunks = -(-size // max(chunk_values(_CHUNK_VALUES) // width, least))
    return -(-size // chunks)


def only_counted(counted: Bool[Array, " time"] | None, index: Array, rows: Array) -> Array:
    """`rows`, with zeros wherever their `index` is not counted or lies past the end."""
    if counted is None:
        return rows
    return jnp.where(jnp.take(counted, index, mode="fill", fill_value=False)[..., None], rows, 0)


def lag_sums(
    read: Reader,
    size: int,
    channels: int,
    lags: int,
    counted: Bool[Array, " time"] | None = None,
    used: Int[Array, ""] | None = None,
) -> tuple[Float[Array, "lags channels channels"], Float[Array, " channels"]]:
    """`sum_t z[t] z[t + lag]'` and `sum_t z[t]`, over all `t` or the `counted` ones.

    `read` gives the rows of `z`, and zeros past its end, which is at row `used` if that is given.
    """

    if lags > _DIRECT_LAGS:
        lead = None if counted is None else lambda index: only_counted(counted, index, read(index))
        return _by_fourier(read, lead, size, channels, lags, used)

    if lags == 2 and counted is None and channels >= _MANY_CHANNELS:
        pairs = -(-size // 2)
        return sum_over_chunks(
            partial(_of_pairs, read),
            pairs,
            chunk_rows(pairs, 2 * channels),
            None if used is None else -(-used // 2),
        )

    def part(index: Array) -> tuple[Array, Array]:
        span = read(index[:, None] + jnp.arange(lags, dtype=index.dtype)).reshape(len(index), -1)
        first = transposed(only_counted(counted, index, span[:, :channels]))
        return (first @ span).reshape(channels, lags, channels).swapaxes(0, 1), first.sum(1)

    return sum_over_chunks(part, size, chunk_rows(size, 2 * lags * channels, least=1024), used)


def _of_pairs(read: Reader, index: Int[Array, " pairs"]) -> tuple[Array, Array]:
    """Lags 0 and 1 in three products over pairs of samples where four are usual, as Karatsuba."""
    even, odd, later = (read(2 * index + i) for i in range(3))
    both, before = transposed(even + odd), transposed(odd)
    within = before @ even
    return jnp.stack(
        [both @ (even + odd) - within - within.T, within.T + before @ later]
    ), both.sum(1)


def _by_fourier(
    read: Reader, lead: Reader | None, size: int, channels: int, lags: int, used: Array | None
) -> tuple[Array, Array]:
    """Correlate each block of `lags` samples with itself and the next, frequency by frequency.

    The transform is a matrix product. At these lengths that beats an FFT, leaves the frequencies
    on the leading axis where the next product wants them, and exists on every device.
    """
    frequencies = np.arange(lags + 1)
    angles = np.pi / lags * (np.outer(frequencies, np.arange(lags)) % (2 * lags))
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    blocks = -(-size // lags)
    group = chunk_rows(blocks, lags * channels, least=64)

    def spectra(reader: Reader, first: Array) -> Array:
        index = (first + jnp.arange(group + 1, dtype=jnp.int32))[:, None] * lags + jnp.arange(lags)
        z = lax.optimization_barrier(reader(index).transpose(1, 2, 0)).reshape(lags, -1)
        spectrum = jnp.asarray(waves.reshape(-1, lags), z.dtype) @ z
        return spectrum.reshape(lags + 1, 2 * channels, group + 1)

    def part(index: Array) -> tuple[Array, Array]:
        whole = spectra(read, index[0])
        first = (whole if lead is None else spectra(lead, index[0]))[..., :-1]
        delay = jnp.asarray((-1.0) ** frequencies[:, None, None], whole.dtype)
        both = lax.optimization_barrier((whole[..., :-1] + delay * whole[..., 1:]).mT)
        return first @ both, first[0, :channels].sum(1)

    cross, total = sum_over_chunks(part, blocks, group, None if used is None else -(-used // lags))
    cross = cross.reshape(lags + 1, 2, channels, 2, channels)
    real = cross[:, 0, :, 0] + cross[:, 1, :, 1]
    imaginary = cross[:, 0, :, 1] - cross[:, 1, :, 0]
    weights = np.where(frequencies % lags == 0, 0.5, 1.0)[:, None, None] / lags
    inverse = jnp.asarray((weights * waves).reshape(-1, lags).T, cross.dtype)
    sums = inverse @ jnp.stack([real, imaginary], axis=1).reshape(-1, channels**2)
    return sums.reshape(lags, channels, channels), total
