"""The blends that `fit_mixture` chooses among: the linear model, aligned and clustered starts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..core.linalg import whiten
from ..core.model import StateSpace
from ..core.noise import predictor_gain
from ..windows.gram import Windows
from ..windows.layout import Layout
from ..windows.survey import Channels
from .alignment import align, local_states
from .blend import Blend, spread
from .em import Clustering, cluster
from .lanes import FOLDS, Lanes, follow, in_rows
from .starts import k_means, linear_gates, regress, renumbering, stretches

EM_RESTARTS = 4
# The sharpness, the slowness and the solution to skip, for each call of `align`.
_ALIGNMENTS = (0.4, 0, 0), (0.5, 1, 1), (0.85, 1, 1), (0.85, 1, 2), (0.6, 4, 0), (0.85, 4, 0)
_CLUSTERINGS = 6
_SOFTNESS = 2.0, 10.0  # Of gates from EM and from k-means. Soft ones extrapolate more smoothly.
_PENALTIES = (1e-3, 1e-6)

_STARTS = ("aligned",) * len(_ALIGNMENTS) + ("clustered",) * _CLUSTERINGS
CANDIDATES = ("linear", *(start for start in _STARTS for _ in _PENALTIES))


class Sample(NamedTuple):
    """Complete windows of the record. Those that are not `real` come last, and are padding."""

    windows: Float[Array, "rows 2*horizon channels"]  # Standardised.
    middle: Int[Array, " rows"]  # The row of the record at which the future begins.
    real: Bool[Array, " rows"]


def sample_windows(windows: Windows, channels: Channels, most: int) -> Sample:
    """All the complete windows, or the `most` at even distances."""
    record, horizon = windows.record, windows.length // 2
    counted = jnp.cumsum(windows.complete(), dtype=jnp.int32)
    size = min(record.size, most)
    ranks = (jnp.arange(size) * jnp.maximum(counted[-1] / size, 1)).astype(jnp.int32)
    first = jnp.searchsorted(counted, ranks, side="right").astype(jnp.int32)
    values = windows.starting_at(first).reshape(size, 2 * horizon, -1) * channels.inverse_scale
    return Sample(values, first + horizon, ranks < counted[-1])


def candidates(
    sample: Sample,
    lanes: Lanes,
    linear: StateSpace,
    channels: Channels,
    key: PRNGKeyArray,
    components: int,
    fewest: int,
) -> tuple[Blend, Clustering]:
    """The blends along a first axis, and the mixture of the windows.

    The regressions leave the last fold out. A component of under `fewest` windows is dropped.
    """
    windows, middle, real = sample
    n, horizon = linear.order, windows.shape[1] // 2
    layout = Layout(horizon, linear.n_outputs, linear.n_inputs)
    y, u = jnp.split(windows[:, horizon], [layout.outputs], axis=1)
    # One draw serves all, since each takes long to compile.
    d, by_time = n + layout.inputs, EM_RESTARTS // 2
    draws = jax.random.uniform(key, (d + _CLUSTERINGS + by_time, max(d, components)), jnp.float32)
    directions, draws = draws[:d, :d].astype(y.dtype) - 0.5, draws[d:, :components]

    single, path = _linear_start(linear, channels, lanes)
    x = path[middle + np.arange(2, dtype=np.int32)[:, None]]
    points = jnp.concatenate([x[0], u], axis=1)
    partitions = lax.map(
        lambda way: k_means(points @ way[0], real, way[1]),
        (_views(single, directions), draws[:_CLUSTERINGS]),
    )
    # A regime may belong to a place or to a time.
    seeds = jnp.concatenate(
        [partitions[by_time - EM_RESTARTS :], stretches(real, draws[-by_time:])]
    )
    clustering = _best_clustering(sample, seeds, layout, n, fewest)

    pasts = jnp.stack([windows[:, :horizon], windows[:, 1 : horizon + 1]]).reshape(2, len(y), -1)
    local, evidence = local_states(clustering, pasts, layout.past)
    # Inputs move the true state quickly too, which makes slowness a poor guide.
    alignments = np.array(_ALIGNMENTS) * [1, 0.03 if layout.inputs else 1, 1]

    def aligned_state(settings: Array) -> tuple[Array, Array, Array]:
        states, overlapping = align(local, evidence, real, *settings)
        return states, overlapping * real[:, None], k_means(states[0], real, draws[0])

    aligned, overlapping, regions = lax.map(aligned_state, alignments.astype(y.dtype))
    partitions = jnp.concatenate([regions, partitions])
    used = real & (in_rows(lanes.fold) != FOLDS - 1)[middle]
    on_path = in_rows(lanes.settled & ~lanes.last)[middle]

    def start(index: Array) -> Blend:
        which, strength = jnp.divmod(index, len(_PENALTIES))
        is_aligned, members = which < len(_ALIGNMENTS), partitions[which]
        # No linear gate parts two regimes with one centre, so an aligned state tries both ways.
        by_em = is_aligned & (strength == 0)
        members = members[:, renumbering(members, overlapping[-1])]
        states = jnp.where(is_aligned, aligned[which], x)
        gates = linear_gates(
            jnp.concatenate([states[0], u], axis=1),
            jnp.where(by_em, overlapping[which], members) * (clustering.regimes.shares > 0),
            jnp.where(by_em, *_SOFTNESS).astype(y.dtype),
        )
        penalty = jnp.array(_PENALTIES, y.dtype)[strength]
        return regress(gates, states, y, u, used & (is_aligned | on_path), penalty)

    def after(first: Array, rest: Array) -> Array:
        return jnp.concatenate([jnp.broadcast_to(first, rest[:1].shape), rest])

    blends = lax.map(start, jnp.arange(len(CANDIDATES) - 1))
    # Equal components make the linear model under any gates, and these give `refine` a start.
    return jax.tree.map(after, single._replace(gates=blends.gates[-1]), blends), clustering


def _linear_start(
    linear: StateSpace, channels: Channels, lanes: Lanes
) -> tuple[Blend, Float[Array, "rows n"]]:
    """The linear model as the only component, and its whitened state along the record."""
    p = linear.n_outputs
    y_scale, u_scale = jnp.split(channels.scale, [p])
    shift = channels.mean[p:] - linear.u_offset
    level = linear.y_offset - channels.mean[:p] + linear.D @ shift
    state = jnp.column_stack([linear.A, linear.B * u_scale, linear.B @ shift])
    outputs = jnp.column_stack([linear.C, linear.D * u_scale, level]) / y_scale[:, None]
    maps = jnp.concatenate([state, outputs])[None]
    single = Blend(maps, (predictor_gain(linear) * y_scale)[None], jnp.zeros_like(maps[:, 0]))
    path = in_rows(follow(single, lanes, jnp.int32(1)).states[:, :, 0])
    mean, root = spread(path, in_rows(lanes.settled))
    return single.in_basis(mean, root), whiten(root, (path - mean).T).T


def _views(single: Blend, directions: Float[Array, "d d"]) -> Float[Array, "clusterings d d"]:
    """Maps of `[x; u]` to cluster on, since a nonlinearity often depends on only a part of it."""
    n, d = single.order, len(directions)
    unit, is_state, fading = np.eye(d), np.arange(d) < n, 0.3 ** np.arange(d)
    outputs = single.maps[0, n:, :-1]
    inputs = unit * ~is_state if d > n else unit[::-1] * fading
    views = outputs.T @ outputs, inputs, directions * fading, unit * is_state, unit, unit * is_state
    # A trace of everything else keeps the clusters of a two-level input from being empty.
    return (jnp.stack(views) + 0.01 * unit).astype(directions.dtype)


def _best_clustering(
    sample: Sample, seeds: Array, layout: Layout, order: int, fewest: int
) -> Clustering:
    windows = sample.windows.reshape(len(sample.real), -1)[:, layout.columns]
    restarts = lax.map(lambda seed: cluster(windows, sample.real, seed, layout, order), seeds)
    index = jnp.argmax(jnp.nan_to_num(restarts.objectives[:, -1], nan=-jnp.inf))
    best = jax.tree.map(lambda x: x[index], restarts)
    shares = best.regimes.shares
    kept = shares * ((shares * sample.real.sum() >= fewest) | (shares == shares.max()))
    return best._replace(regimes=best.regimes._replace(shares=kept / kept.sum()))
