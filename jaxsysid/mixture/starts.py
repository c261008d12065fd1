"""From states and a partition of them to a blend, in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from ..core.linalg import cholesky, epsilon, identity, positive_or_one, transposed
from .blend import SHUT, Blend, regressors

_LLOYD_ROUNDS = 15


def k_means(
    points: Float[Array, "rows d"], real: Bool[Array, " rows"], draws: Float[Array, " components"]
) -> Float[Array, "rows components"]:
    """Which cluster each row is in, as ones and zeros. The `real` rows come first.

    Each uniform draw picks a first centre from its own share of the rows.
    """
    clusters = np.arange(len(draws), dtype=np.int32)
    first = ((clusters + draws) * real.sum() / len(draws)).astype(jnp.int32)

    def improve(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        nearest = jnp.sum((points[:, None] - state[0]) ** 2, -1).argmin(1)
        members = ((nearest[:, None] == clusters) & real[:, None]).astype(points.dtype)
        count = members.sum(0)[:, None]
        centres = jnp.where(count > 0, members.T @ points / positive_or_one(count), state[0])
        return (centres, members), None

    start = points[first], jnp.zeros((len(points), len(draws)), points.dtype)
    return lax.scan(improve, start, length=_LLOYD_ROUNDS)[0][1]


def stretches(real: Bool[Array, " rows"], draws: Float[Array, "*ways components"]) -> Array:
    """For each component, the rows of a stretch of time within its own share of the `real` ones."""
    components = draws.shape[-1]
    place = jnp.arange(len(real))[:, None] * (components / jnp.maximum(real.sum(), 1))
    into = place - jnp.arange(components) - 2 / 3 * draws[..., None, :]
    return (into >= 0) & (into < 1 / 3)


def renumbering(members: Float[Array, "rows components"], like: Array) -> Int[Array, " components"]:
    """The column of `members` for each column of `like`, pairing the largest overlaps first."""

    def pair(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        overlap, order = state
        ours, theirs = jnp.divmod(overlap.argmax().astype(jnp.int32), len(overlap))
        overlap = overlap.at[ours].set(-jnp.inf).at[:, theirs].set(-jnp.inf)
        return (overlap, order.at[theirs].set(ours)), None

    overlap = members.T @ like
    return lax.scan(pair, (overlap, jnp.zeros(len(overlap), jnp.int32)), length=len(overlap))[0][1]


def linear_gates(
    points: Float[Array, "rows d"], members: Float[Array, "rows components"], softness: Array
) -> Float[Array, "components d+1"]:
    """The discriminant of Gaussian classes, whose shared covariance is widened by `softness`."""
    count = members.sum(0)
    total = jnp.maximum(count.sum(), 1)
    centres = members.T @ points / positive_or_one(count)[:, None]
    within = ((points.T * members.sum(1)) @ points - (centres.T * count) @ centres) / total
    slopes = cho_solve((cholesky(softness * within + 1e-2 * identity(within)), True), centres.T).T
    constants = jnp.log(positive_or_one(count) / total) - jnp.sum(slopes * centres, 1) / 2
    return jnp.column_stack([slopes, jnp.where(count > 0, constants, SHUT)])


def regress(
    gates: Float[Array, "components n+inputs+1"],
    x: Float[Array, "2 rows n"],
    y: Float[Array, "rows outputs"],
    u: Float[Array, "rows inputs"],
    used: Bool[Array, " rows"],
    penalty: Float[Array, ""],
) -> Blend:
    """Fit the outputs, and then the next state with the innovation among its regressors."""
    z = regressors(x[0], u)
    root = used / jnp.sqrt(jnp.maximum(used.sum(), 1).astype(z.dtype))
    weights = jax.nn.softmax(z @ gates.T)

    def solve(z: Array, targets: Array) -> tuple[Array, Array]:
        features = (root[:, None, None] * weights[..., None] * z[:, None]).reshape(len(z), -1)
        columns = transposed(features)
        apart = jnp.kron(identity(weights) - 1 / len(gates), identity(z))
        ridge = jnp.maximum(penalty, epsilon(z) ** 0.7) * apart + epsilon(z) ** 0.8 * identity(
            apart
        )
        targets = root[:, None] * targets
        solution = cho_solve((cholesky(columns @ features + ridge), True), columns @ targets)
        return solution.reshape(len(gates), z.shape[1], -1).mT, targets - features @ solution

    outputs, errors = solve(z, y)
    size = jnp.sqrt(jnp.sum(errors**2, 0) + epsilon(z))
    states, _ = solve(jnp.column_stack([z, errors / positive_or_one(root)[:, None] / size]), x[1])
    maps, gains = jnp.split(states, [z.shape[1]], axis=-1)
    return Blend(jnp.concatenate([maps, outputs], axis=1), gains / size, gates)
