"""What a subspace fit returns."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from ...core.calls import is_traced, replace, run
from ...core.linalg import unwhiten_map
from ...core.result import Result
from ..cca import all_correlations


class SubspaceFit(Result):
    """A subspace fit: `.model`, `.ok` and `.status`, and the diagnostics below.

    Attributes:
        order: The number of states.
        horizon: The length of the past and of the future window.
        method: `"cca"` or `"ssarx"`, whichever ran.
        ssarx: Whether that was `"ssarx"`, as an array, which `jit` and `vmap` can return.
        observability: `[C; C A; ...]` over the horizon; for `"cca"`, as the data gave it.
        correlations: All the canonical correlations, descending. They drop after the true order.
        predictor: The regression of the future outputs `[y(t); y(t+1); ...]` on the past
            `[y(t-1); y(t-2); ...; u(t-1); u(t-2); ...]`, about their means. For `"ssarx"`, each
            future output is first rid of what the future's own earlier samples predict.
        criterion: If the order was chosen, the criterion at orders 0, 1, ...; the least won.
        horizon_criterion: If the horizon was chosen, the AIC of ARX fits with 0, 1, ... lags.
    """

    ssarx: Bool[Array, ""]
    observability: Float[Array, "future n"]
    criterion: Float[Array, " orders"] | None
    horizon_criterion: Float[Array, " lags"] | None
    _coupling: Float[Array, "future past"]
    _past: Float[Array, "past past"]
    _future: Float[Array, "future future"]

    @property
    def order(self) -> int:
        return self.model.order

    @property
    def horizon(self) -> int:
        return self.observability.shape[-2] // self.model.n_outputs

    @property
    def method(self) -> Any:
        if is_traced(self.ssarx):
            raise ValueError("method is text, which cannot be traced. Read .ssarx instead.")
        return np.where(self.ssarx, "ssarx", "cca").tolist()

    @property
    def correlations(self) -> Float[Array, " future"]:
        return run(all_correlations, self._coupling)

    @property
    def predictor(self) -> Float[Array, "future past"]:
        p, m = self.model.n_outputs, self.model.n_inputs
        return run(_predictor, self._coupling, self._past, self._future, outputs=p, inputs=m)

    def _facts(self) -> dict[str, Any]:
        facts = {name: fact for name, fact in super()._facts().items() if fact is not None}
        if is_traced(self.ssarx) or self.ssarx.ndim:
            return facts
        del facts["ssarx"]
        return facts | {"method": self.method, "horizon": self.horizon}


def _predictor(coupling: Array, past: Array, future: Array, *, outputs: int, inputs: int) -> Array:
    place = np.arange(past.shape[-1]).reshape(-1, outputs + inputs)[::-1]
    newest_first = np.concatenate([place[:, :outputs].ravel(), place[:, outputs:].ravel()])
    return unwhiten_map(future @ coupling, past)[..., newest_first]


def truncate(fit: SubspaceFit, order: int) -> SubspaceFit:
    """Drop the states after these, which must have been switched off."""
    model, n = fit.model, slice(order)
    P0 = None if model.P0 is None else model.P0[n, n]
    A, B, C, Q, S = model.A[n, n], model.B[n], model.C[:, n], model.Q[n, n], model.S[n]
    model = replace(model, A=A, B=B, C=C, Q=Q, S=S, P0=P0)
    return replace(fit, model=model, observability=fit.observability[:, n])
