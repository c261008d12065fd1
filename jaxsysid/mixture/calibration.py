"""From a blend to a `Mixture`: its state whitened, and its noise measured, along the record."""

import jax.numpy as jnp
from jaxtyping import Array

from ..core.calls import replace
from ..core.linalg import cholesky, epsilon, identity, positive_or_one
from .blend import Blend, spread
from .lanes import Lanes, Run, in_rows
from .model import Mixture

_POOLED_SAMPLES = 10  # For each output: how much of the common noise each component is lent.


def calibrated(model: Mixture, blend: Blend, lanes: Lanes, predictor: Run) -> Mixture:
    """`model`, with these equations. `predictor` is their run of one-step predictions."""
    x, u, settled = (in_rows(v) for v in (predictor.states[:, :, 0], lanes.u, lanes.settled))
    scored = in_rows(lanes.scored).astype(x.dtype)
    errors = scored * in_rows(predictor.errors)
    weights = blend.weights(x, u) * settled[:, None]
    mean, root = spread(x, settled)

    def per_sample(gram: Array, count: Array) -> Array:
        scale = positive_or_one(count) ** -0.5
        return gram * scale[..., None] * scale[..., None, :]

    grams = jnp.einsum("tc,ti,tj->cij", weights, errors, errors)
    counts, lent = weights.T @ scored, _POOLED_SAMPLES * errors.shape[1]
    noise = per_sample(grams + lent * per_sample(grams.sum(0), counts.sum(0)), counts + lent)
    floor = 8 * noise.shape[-1] * epsilon(x) * noise + epsilon(x) ** 2

    count = weights.sum(0)
    points = jnp.concatenate([jnp.linalg.solve(root, (x - mean).T).T, u], axis=1)
    return replace(
        model,
        _blend=blend.in_basis(mean, root),
        _noise=cholesky(noise + floor * identity(noise)),
        _centres=weights.T @ points / positive_or_one(count)[:, None],
        shares=count / positive_or_one(count.sum()),
    )
