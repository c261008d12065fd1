"""What the optimiser loop minimises."""

import abc

import equinox as eqx
from jaxtyping import Array, Float, PyTree

MOST_CURVED = 1200  # Past this side of the curvature, a step takes seconds.


class Objective(eqx.Module):
    """A loss, with its data as fields: new data of the same shape then reuses the compiled loop.

    The loop's thresholds suit a loss on a logarithmic scale, such as the negative log-likelihood
    of one value, and parameters of about unit size.
    """

    @abc.abstractmethod
    def loss(self, parameters: PyTree) -> Float[Array, ""]:
        """What to minimise. The library's own optimisers step back from NaN and infinity."""


class Curved(Objective):
    """A loss with a positive semidefinite stand-in for its Hessian: Gauss-Newton's or Fisher's."""

    @abc.abstractmethod
    def quadratic(
        self, parameters: PyTree
    ) -> tuple[Float[Array, ""], Float[Array, " size"], Float[Array, "size size"]]:
        """The loss, its gradient and its curvature, in the order of `ravel_pytree(parameters)`."""


class FirstOrder(Objective):
    """Another objective without its curvature, where that would be too large to factorise."""

    objective: Objective

    def loss(self, parameters: PyTree) -> Float[Array, ""]:
        return self.objective.loss(parameters)
