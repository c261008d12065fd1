"""`check_residuals`: whether a model has left anything predictable in a record."""

from statistics import NormalDist
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import betainc, gammaincc
from jaxtyping import Array, Bool, Float, Int

from ..core import checks
from ..core.calls import replace
from ..core.labels import Labelled, Labels
from ..core.linalg import epsilon, positive_or_one, safe_sqrt
from ..core.model import StateSpace, as_model
from ..core.printing import Printable, is_concrete
from ..core.recursion import in_blocks
from .predictions import forecast_error
from .start import samples_to_set_state
from .steps import Filter
from .trials import Trial, data_for, deviations, each_trial, labels_of, run_on_trials

_SAMPLES_A_LAG = 4  # With fewer, the tests do not hold their level.
_BATCH_VALUES = 2**20
_MAX_LAGS = 1000


class Residuals(Printable, Labelled):
    """The correlations of a model's one-step errors `e`, with their limits, and two tests.

    Attributes:
        autocorrelation: Of `e[t]` with `e[t - k]` in the same output, for `k` in `.lags`.
        cross_correlation: Of `e[t]` with `u[t - k]`, for `k` in `.cross_lags`. At positive lags it
            shows dynamics that the model lacks; at negative ones, only feedback.
        autocorrelation_limit, cross_correlation_limit: For a right model, each correlation lies
            within plus or minus its limit with probability `level`.
        whiteness_p, independence_p: The p-values of the tests over all lags together.
    """

    autocorrelation: Float[Array, "lags outputs"]
    autocorrelation_limit: Float[Array, "lags outputs"]
    whiteness_p: Float[Array, " outputs"]
    cross_correlation: Float[Array, "2*lags+1 outputs inputs"]
    cross_correlation_limit: Float[Array, "outputs inputs"]
    independence_p: Float[Array, "outputs inputs"]
    level: float = eqx.field(static=True, default=0.95)
    labels: Labels = eqx.field(static=True, default=Labels())

    @property
    def n_outputs(self) -> int:
        """The number of output channels."""
        return self.independence_p.shape[-2]

    @property
    def n_inputs(self) -> int:
        """The number of input channels."""
        return self.independence_p.shape[-1]

    @property
    def lags(self) -> Int[np.ndarray, " lags"]:
        """1, 2, ..., in samples."""
        return np.arange(self.autocorrelation.shape[-2]) + 1

    @property
    def cross_lags(self) -> Int[np.ndarray, " 2*lags+1"]:
        """..., -1, 0, 1, ..., in samples."""
        return np.arange(-len(self.lags), len(self.lags) + 1)

    @property
    def white(self) -> Bool[Array, " outputs"]:
        """Whether the errors of each output pass as white."""
        return self.whiteness_p >= 1 - self.level

    @property
    def independent(self) -> Bool[Array, "outputs inputs"]:
        """Whether the errors of each output pass as independent of each input's past."""
        return self.independence_p >= 1 - self.level

    def _facts(self) -> dict[str, Any]:
        def passed(flags: Array) -> Any:
            return f"{np.sum(flags):,} of {flags.size:,}" if is_concrete(flags) else flags

        facts = {"lags": len(self.lags), "level": self.level, "white": passed(self.white)}
        return facts | ({"independent": passed(self.independent)} if self.n_inputs else {})

    def _table(self) -> dict[str, Any]:
        if self.whiteness_p.ndim > 1 or not is_concrete(self.whiteness_p):
            return {}
        table = {"output": list(map(str, self.output_names)), "p, white": self.whiteness_p}
        inputs = enumerate(self.input_names[:4])
        return table | {f"p, independent of {k}": self.independence_p[:, i] for i, k in inputs}


def check_residuals(
    model: StateSpace, data: Any, *, lags: int | None = None, level: float = 0.95
) -> Residuals:
    """Test whether the one-step errors are white, and independent of the past inputs.

    Whiteness is a portmanteau test that allows the noise to vary in size. Independence is an F
    test of each input's lags in a regression of the error on its own lags, so it holds its level
    for inputs of any colour, for coloured errors, and under feedback. Use data that the model was
    not fitted to. Gaps are left out, and trials are pooled. Beside the Kalman filter, the cost is
    `O(samples outputs (log samples + inputs lags^2))`.

    Args:
        model: The model.
        data: The record.
        lags: The largest lag, in samples. By default 20, or fewer for a short record.
        level: The confidence of the limits, and of `.white` and `.independent`.

    Example:
        >>> import jaxsysid as sid
        >>> plant = sid.datasets.random_system(3, outputs=2, inputs=2)
        >>> found = sid.check_residuals(plant, sid.datasets.sample(plant, 400), level=0.999)
        >>> bool(found.white.all() and found.independent.all())
        True
    """
    model = as_model(model)
    data = data_for(model, data)
    level = checks.fraction("level", level, "0.95")
    lags = _lags(lags, np.array(data.lengths) - samples_to_set_state(model))
    quantile = NormalDist().inv_cdf((1 + level) / 2)
    found = run_on_trials(_check, model, data, quantile, each=None, lags=lags)
    return replace(found, level=level, labels=labels_of(model, data))


def _lags(lags: int | None, lengths: Int[np.ndarray, " trials"]) -> int:
    """Check the largest lag against the samples that have so many before them, or choose it."""

    def fits(lags: int) -> bool:
        return np.maximum(lengths - lags, 0).sum() >= _SAMPLES_A_LAG * lags

    if lags is None:
        lags = max(filter(fits, range(1, 21)), default=1)
    lags = checks.count("lags", lags)
    if lags > _MAX_LAGS or not fits(lags):
        raise ValueError(
            f"lags={lags} is too many: the limit is {_MAX_LAGS:,}, each lag needs "
            f"{_SAMPLES_A_LAG + 1} samples, and data has {np.maximum(lengths, 0).sum()} beyond "
            "those that set the state. Pass fewer lags, or a longer record."
        )
    return lags


def _check(model: StateSpace, stacks: list[Trial], quantile: Array, *, lags: int) -> Residuals:
    filter = Filter.of(model)
    stacks = [deviations(model, trials) for trials in stacks]

    def joined(parts: list[Array]) -> Array:
        """The trials end to end, with enough zeros between them that no lag reaches across."""
        padded = (jnp.pad(x, ((0, 0), (lags, 0), (0, 0))) for x in parts)
        return jnp.concatenate([x.reshape(len(x) * x.shape[1], x.shape[2]) for x in padded])

    real = joined([t.is_real[..., None] for t in stacks])
    age = joined(
        [jnp.indices((*t.y.shape[:2], 1))[1] - samples_to_set_state(model) for t in stacks]
    )
    y, u = joined([t.y for t in stacks]), joined([t.u for t in stacks])
    seen = real & (age >= 0) & ~jnp.isnan(y)
    errors = joined([each_trial(lambda t: forecast_error(filter, t, 1), s) for s in stacks])
    errors = _normalised(jnp.where(seen, errors, 0), jnp.where(seen, y, 0))
    u = _normalised(_centred(u, real), u)

    def against_inputs(columns: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        e, seen = columns
        # The zeros before a trial would give its first rows all the leverage of a smooth input.
        rows = seen & (age[:, 0] >= lags)
        # At lag 0 a controller answers the error, which only a model with D can tell apart.
        p = _independence(*lax.stop_gradient((e, u)), rows, model.D.any(), lags)
        return *_cross_correlation(e, u, real.sum(), lags), p

    p, m = model.D.shape
    batch = min(max(1, _BATCH_VALUES // (len(y) * (1 + lags * m))), p)
    auto, auto_std, white = lax.map(lambda e: _whiteness(e, lags), errors.T, batch_size=batch)
    if m:
        columns = _normalised(_centred(errors, seen), errors).T, seen.T
        cross, cross_std, independent = lax.map(against_inputs, columns, batch_size=batch)
    else:
        cross, cross_std, independent = jnp.zeros((p, 2 * lags + 1, 0)), model.D, model.D
    unmeasured = jnp.where(seen.any(0), 0, jnp.nan)
    return Residuals(
        auto.T,
        quantile * auto_std.T,
        white + unmeasured,
        cross.swapaxes(0, 1).astype(auto.dtype),
        quantile * cross_std,
        independent + unmeasured[:, None],
    )


def _centred(x: Float[Array, "time k"], counted: Bool[Array, "time #k"]) -> Array:
    return jnp.where(counted, x - x.sum(0) / jnp.maximum(counted.sum(0), 1), 0)


def _normalised(x: Float[Array, "time k"], source: Float[Array, "time k"]) -> Array:
    """Columns of norm 1, or zeros where they are mere rounding of their source."""
    norm, source_norm = (safe_sqrt(jnp.sum(z**2, axis=0)) for z in (x, source))
    return jnp.where(norm <= epsilon(x) ** 0.6 * source_norm, 0, x / positive_or_one(norm))


def _correlation(a: Float[Array, " time"], b: Float[Array, "time k"]) -> Array:
    """`sum_t a[t] b[t - k]` for every `k`, with the negative ones at the end."""
    size = 1 << (2 * len(a) - 1).bit_length()
    spectrum = jnp.fft.rfft(a, size)[:, None] * jnp.fft.rfft(b, size, axis=0).conj()
    return jnp.fft.irfft(spectrum, size, axis=0)


def _whiteness(e: Float[Array, " time"], lags: int) -> tuple[Array, Array, Array]:
    """The autocorrelation, its standard deviation for white errors, and the p-value."""
    correlation, variance = (_correlation(x, x[:, None])[1 : lags + 1, 0] for x in (e, e**2))
    # Gaps can leave a lag without any pair.
    empty = variance <= 100 * epsilon(e) * jnp.sum(e**4)
    statistic = jnp.sum(jnp.where(empty, 0, correlation**2 / jnp.where(empty, 1, variance)))
    freedom = jnp.maximum(jnp.sum(~empty), 1).astype(e.dtype)
    p = gammaincc(freedom / 2, lax.stop_gradient(statistic) / 2)
    return correlation, safe_sqrt(variance), p


def _cross_correlation(
    e: Float[Array, " time"], u: Float[Array, "time inputs"], samples: Array, lags: int
) -> tuple[Array, Array]:
    """The correlation around lag 0, and its standard deviation for independent signals.

    That is its spread over all shifts, which is Bartlett's formula without a cut-off.
    """
    correlation = _correlation(e, u)
    return correlation[np.arange(-lags, lags + 1)], safe_sqrt(jnp.sum(correlation**2, 0) / samples)


def _independence(
    e: Float[Array, " time"], u: Float[Array, "time inputs"], seen: Array, direct: Array, lags: int
) -> Float[Array, " inputs"]:
    """The p-value of each input's lags, in a regression of `e` on those and on its own."""
    block = min(len(e), max(64, _BATCH_VALUES // (8 * lags * u.shape[1])))
    width = 2 * lags + 2

    def add_block(grams: Array, rows: tuple[Array, Array]) -> tuple[Array, None]:
        times, counted = rows
        earlier = times[:, None] - jnp.arange(lags + 1)
        own = jnp.broadcast_to(e[earlier], (u.shape[1], *earlier.shape))
        z = jnp.concatenate([own, u.T[:, earlier]], axis=2) * counted[:, None]
        return grams + z.mT @ z, None

    blocks = in_blocks(jnp.arange(len(e)), block), in_blocks(seen, block)
    grams, _ = lax.scan(add_block, jnp.zeros((u.shape[1], width, width), e.dtype), blocks)
    place = jnp.arange(1, width)

    def test(gram: Array) -> Array:
        used = jnp.stack([place <= lags, direct | (place != lags + 1)])
        (before, after), (own, rank) = jax.vmap(_unexplained, (None, 0))(gram, used)
        added, left = rank - own, seen.sum() - 1 - rank
        share = jnp.clip(after / positive_or_one(before), 0, 1)
        p = betainc(jnp.maximum(left, 1) / 2, jnp.maximum(added, 1) / 2, share)
        return jnp.where(
            jnp.isnan(gram).any(), jnp.nan, jnp.where((added > 0) & (before > 0), p, 1)
        )

    return jax.vmap(test)(grams).astype(e.dtype)


def _unexplained(gram: Array, used: Bool[Array, " regressors"]) -> tuple[Array, Array]:
    """The squares that these regressors leave of the first column, and their rank."""
    values, vectors = jnp.linalg.eigh(jnp.where(used & used[:, None], gram[1:, 1:], 0))
    # A smooth input, or a few sines, spans fewer directions than it has lags.
    kept = values > 100 * epsilon(gram) * values[-1]
    parts = (jnp.where(used, gram[0, 1:], 0) @ vectors) ** 2 / jnp.where(kept, values, 1)
    left = gram[0, 0] - jnp.sum(jnp.where(kept, parts, 0))
    return jnp.maximum(left, 100 * epsilon(gram) * gram[0, 0]), kept.sum()
