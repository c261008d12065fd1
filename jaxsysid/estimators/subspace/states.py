"""The state of a subspace fit: the part of the past that says most about the future."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.linalg import (
    checked_cholesky,
    epsilon,
    identity,
    orthonormalise,
    row_gram,
    unwhiten_map,
    whiten,
)
from ...core.routes import rarely
from ...windows.covariance import Covariance
from ...windows.layout import Layout
from ..cca import Canonical


class Root(NamedTuple):
    """Linear maps of a window, as rows whose inner products `cov` are their covariances."""

    rows: Float[Array, "k width"]
    cov: Float[Array, "k k"]

    @staticmethod
    def of(rows: Float[Array, "k width"]) -> "Root":
        return Root(rows, row_gram(rows))

    def cholesky(self, ridge: Array | float) -> tuple[Float[Array, "k k"], Bool[Array, ""]]:
        """The lower factor of `cov + ridge I`, and whether it takes `orthonormalise` to get it."""
        return checked_cholesky(self.cov + ridge * identity(self.cov), epsilon(self.cov) ** 0.4)


class Halves(NamedTuple):
    """A past and a future, with all that their canonical pairs at different ridges share."""

    past: Root
    future: Root
    cross: Float[Array, "future past"]

    @staticmethod
    def of(past: Float[Array, "past first"], future: Float[Array, "future width"]) -> "Halves":
        """From the rows of each. Those of the past may leave out their last zeros."""
        return Halves(Root.of(past), Root.of(future), future[:, : past.shape[1]] @ past.T)

    @staticmethod
    def given_inputs(moments: Covariance, layout: Layout) -> "Halves":
        """The two halves of a window, with its future inputs regressed out."""
        past = layout.past
        return Halves.of(moments.lower[past, past], moments.lower[past.stop :, past.start :])

    def pairs(self, ridge: Float[Array, ""], rank: int) -> Canonical:
        """The leading canonical pairs, with `ridge` in both whitenings."""
        (past, poor_past), (future, poor_future) = (half.cholesky(ridge) for half in self[:2])

        def precise() -> tuple[Array, Array, Array]:
            (past, before), (future, after) = (orthonormalise(x.rows, ridge) for x in self[:2])
            return past, future, after[:, : before.shape[1]] @ before.T

        def plain() -> tuple[Array, Array, Array]:
            return past, future, whiten(future, whiten(past, self.cross.T).T)

        return Canonical.of(
            *rarely("ill-conditioned", poor_past | poor_future, precise, plain), rank
        )


class States(NamedTuple):
    """The state is `map @ past`, and `O @ state` is the future that it predicts.

    A state may be switched off: it is then zero in both, and so in every matrix of the model.
    That lets one compiled program, and one decomposition, serve every order up to its rank.
    """

    pairs: Canonical
    O: Float[Array, "future rank"]
    map: Float[Array, "rank past"]
    active: Bool[Array, " rank"]

    @staticmethod
    def of(pairs: Canonical, state_map: Float[Array, "rank past"] | None = None) -> "States":
        root = jnp.sqrt(pairs.correlations)
        O = pairs.future @ pairs.U * root
        if state_map is None:
            state_map = unwhiten_map((pairs.V * root).T, pairs.past)
        visible = _visible(*lax.stop_gradient((O, pairs.correlations)))
        return States(pairs, O, state_map, visible).first(len(root))

    def first(self, order: Int[Array, ""] | int) -> "States":
        """Switch off all the states after these."""
        active = self.active & (jnp.arange(len(self.active)) < order)
        O, state_map = jnp.where(active, self.O, 0), jnp.where(active[:, None], self.map, 0)
        return States(self.pairs, O, state_map, active)


def _visible(O: Float[Array, "future rank"], correlations: Array) -> Bool[Array, " rank"]:
    """Which states add more than rounding to the futures that the earlier ones can make.

    Past the true order of nearly noise-free data, a column of `O` is mostly a faint copy of the
    first ones. Such a state would take huge gains, to cancel a part of theirs.
    """
    added = jnp.diag(jnp.linalg.qr(O, mode="r")) ** 2
    return ~(added <= 2 * epsilon(O) * jnp.sum(O**2) * (1 - correlations**2))
