"""Subspace fits in NumPy, for a search over hundreds of them.

`fit_subspace` compiles for seconds at each horizon and method, where one of these takes
milliseconds. They are plainer: every matrix but `"cca"`'s `A` is a regression on the windows. The
promising ones are refined afterwards.

A linear map of a window is held as a row whose inner products are its covariances, so every
regression is a small least-squares problem, at the square root of the Gram matrix's condition.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from ..core.bridge import bridge
from ..core.calls import replace, run
from ..core.doubling import radius_tolerance
from ..core.model import StateSpace
from ..estimators.subspace.choice import state_price
from ..windows.layout import Layout
from .spans import Source

Rows = Float[np.ndarray, "k width"]

_FLOOR = 1e-11  # Of a standardised channel: what is fainter is rounding.
_CHUNK = 4096
_WINDOWS_PER_OUTPUT = 4  # Fewer cannot show how the noise of the outputs is correlated.
_WHOLE_SHARE, _WINDOWS_PER_COLUMN = 0.5, 10  # With fewer whole windows than both, gaps are filled.


class WindowRows(NamedTuple):
    """Each standardised channel at each time of a window. Entry 0 is its mean, the rest varies."""

    samples: Float[np.ndarray, "time channels width"]
    outputs: int
    windows: int
    bridged: bool  # Whether gaps were filled with no regard to the other channels.

    @staticmethod
    def of(source: Source, span: range, horizon: int) -> "WindowRows":
        z, length = source.standardised[span.start : span.stop], 2 * horizon
        width = length * z.shape[1]
        firsts, sizes = source.pieces(span)
        starts = np.concatenate(
            [np.arange(n - length + 1) + i - span.start for i, n in zip(firsts, sizes, strict=True)]
        )

        def unbroken(z: np.ndarray) -> np.ndarray:
            gaps = np.r_[0, np.cumsum(np.isnan(z).any(1))]
            return starts[gaps[starts + length] == gaps[starts]]

        enough = min(_WHOLE_SHARE * len(starts), _WINDOWS_PER_COLUMN * width)
        if len(whole := unbroken(z)) < enough:
            whole = unbroken(z := source.filled[span.start : span.stop])
        if bridged := len(whole) < enough:
            measured = np.r_[0, np.cumsum(~np.isnan(z).all(1))]
            whole = starts[measured[starts + length] - measured[starts] > length // 4]
            z = run(bridge, z)
        if len(whole) < 3:
            raise ValueError("too few windows")
        upper = np.zeros((0, width + 1))
        for chunk in np.array_split(whole, -(-len(whole) // _CHUNK)):
            windows = z[chunk[:, None] + np.arange(length)].reshape(len(chunk), -1)
            windows = np.column_stack([np.ones(len(chunk)), windows])
            upper = upper_factor(np.vstack([upper, windows]))
        rows = upper[:, 1:].T / upper[0, 0]
        return WindowRows(rows.reshape(length, z.shape[1], -1), source.outputs, len(whole), bridged)


class Sketch:
    """One decomposition of the windows, which gives a model of every order."""

    def __init__(self, windows: WindowRows, method: str, ridge: float, feedthrough: bool):
        samples, p = windows.samples, windows.outputs
        k = len(samples) // 2
        centred = samples[..., 1:]
        past = flat(centred[:k])
        if method == "cca":
            inputs = flat(centred[k:, p:])
            past, future = (_unexplained(x, inputs) for x in (past, flat(centred[k:, :p])))
        else:
            future = _corrected_future(centred, p, feedthrough, windows.windows)
        (upper, white_past), (_, white_future) = _whiten(past, ridge), _whiten(future, ridge)
        _, correlations, directions = linalg.svd(white_future @ white_past.T, full_matrices=False)
        state_map = linalg.solve_triangular(upper, directions[correlations > 1e-7].T).T
        # Each state is made uncorrelated with the earlier ones and of unit variance.
        upper, state = _whiten(state_map @ past, 0)
        state_map = linalg.solve_triangular(upper, state_map, trans="T")

        self._correlations = correlations
        self._size = np.float64(windows.windows), Layout(k, p, samples.shape[1] - p)
        self.most_states = min(len(state_map), (k - 1) * p)
        self._x, self._following = (state_map @ flat(samples[t : k + t]) for t in (0, 1))
        self._y, self._u = samples[k, :p], samples[k, p:]
        self._observability = future @ state.T if method == "cca" else None
        self._feedthrough = feedthrough
        self._correlated = windows.windows > _WINDOWS_PER_OUTPUT * p

    def states_above_chance(self) -> int:
        """The order that `fit_subspace` would choose, if there is no ridge."""
        price = float(run(state_price, self._size[0], layout=self._size[1]))
        return int(np.sum(self._correlations**2 > -np.expm1(-price) + np.isinf(price)))

    def model(self, order: int, stable: bool) -> StateSpace:
        """Of the standardised channels. `stable` mirrors the poles outside the unit circle."""
        if order > self.most_states:
            raise ValueError(f"the windows show only {self.most_states} states")
        x, following, y, u = self._x[:order], self._following[:order], self._y, self._u
        direct = u * self._feedthrough
        if self._observability is None:
            C = _on_variations(y, x, direct)[:, :order]
        else:
            O = self._observability[:, :order]
            C = O[: len(y)]
        D = _on_variations(y - C @ x, direct)
        innovation = y - C @ x - D @ u
        # The innovation is among the regressors, since the input may react to it.
        news = innovation if self._correlated else innovation[:0]
        if self._observability is None:
            A = _on_variations(following, x, u, news)[:, :order]
        else:
            A = regress(O[len(y) :].T, O[: -len(y)].T, 1e-8 * linalg.norm(O)).T
        A = _mirrored(A) if stable and grows(A) else A
        B = _on_variations(following - A @ x, u, news)[:, : len(u)]
        errors = np.vstack([following - A @ x - B @ u, innovation])
        noise = errors[:, 1:] @ errors[:, 1:].T
        if not self._correlated:
            noise = linalg.block_diag(noise[:order, :order], np.diag(np.diag(noise)[order:]))
        noise += 1e-14 * np.diag(np.diag(noise))

        A, rest = _equilibrium(A, errors[:order, 0])
        away = np.column_stack([x[:, 0] - rest, x[:, 1:]])
        fields = dict(A=A, B=B, C=C, D=D, y_offset=C @ rest + innovation[:, 0])
        fields |= dict(Q=noise[:order, :order], R=noise[order:, order:], S=noise[:order, order:])
        blank = StateSpace(A=0.0, C=0.0)
        return replace(
            blank, **fields, u_offset=np.zeros(len(u)), P0=away @ away.T if len(u) else None
        )


def grows(A: Float[Any, "n n"]) -> bool:
    """Whether a pole lies outside the unit circle, by more than rounding."""
    return bool(np.abs(np.linalg.eigvals(np.asarray(A))).max(initial=0) > 1 + radius_tolerance(A))


def _mirrored(A: Float[np.ndarray, "n n"]) -> Float[np.ndarray, "n n"]:
    poles, shapes = np.linalg.eig(A)
    poles = poles / np.maximum(np.abs(poles), 1) ** 2
    return np.linalg.solve(shapes.T, (shapes * poles).T).T.real


def _equilibrium(A: np.ndarray, drift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`A`, and the state where `x = A x + drift`. A ramp is a very slow approach to a far one."""
    if np.abs(np.linalg.eigvals(A) - 1).min(initial=1) < 1e-9:
        A = (1 - 2e-9) * A
    return A, np.linalg.solve(np.eye(len(A)) - A, drift)


def _corrected_future(centred: np.ndarray, outputs: int, feedthrough: bool, windows: int) -> Rows:
    """SSARX: each future output, less what an ARX fit predicts from the earlier future."""
    k, channels = len(centred) // 2, centred.shape[1]
    now = centred[k] * ((np.arange(channels) >= outputs) & feedthrough)[:, None]
    regressors, y = np.vstack([flat(centred[:k]), now]), centred[k, :outputs]
    # A faint prior of size 1 / lag holds down what a smooth input leaves undetermined.
    noise = linalg.norm(_unexplained(y, regressors)) / np.sqrt(outputs * windows)
    arx = regress(y, regressors, np.repeat(np.r_[k:0:-1, 1], channels) * noise + _FLOOR)
    ahead = flat(centred[k:])
    predicted = [arx[:, -size:] @ ahead[:size] for size in channels * np.arange(1, k + 1)]
    return flat(centred[k:, :outputs]) - np.vstack(predicted)


def upper_factor(columns: np.ndarray) -> np.ndarray:
    """The triangle of a QR decomposition, which has the same inner products of columns."""
    return np.asarray(np.linalg.qr(columns, mode="r"))


def flat(samples: np.ndarray) -> Rows:
    """The rows of some samples, one sample after the other."""
    return samples.reshape(-1, samples.shape[-1])


def _whiten(rows: Rows, ridge: float) -> tuple[Float[np.ndarray, "k k"], Rows]:
    """The upper factor of `rows rows' + ridge I`, and `rows` whitened by it."""
    q, upper = np.linalg.qr(np.vstack([rows.T, (np.sqrt(ridge) + _FLOOR) * np.eye(len(rows))]))
    return upper, q[: rows.shape[1]].T


def regress(target: Rows, regressors: Rows, damping: np.ndarray | float = _FLOOR) -> np.ndarray:
    """The least-squares coefficients, with a penalty of `|damping coefficients|^2`."""
    q, upper = np.linalg.qr(np.vstack([regressors.T, damping * np.eye(len(regressors))]))
    return np.linalg.solve(upper, (target @ q[: regressors.shape[1]]).T).T


def _on_variations(target: Rows, *regressors: Rows) -> np.ndarray:
    """A regression that leaves the means to a constant."""
    return regress(target[:, 1:], np.vstack(regressors)[:, 1:])


def _unexplained(target: Rows, regressors: Rows) -> Rows:
    basis = _whiten(regressors, 0)[1]
    return target - target @ basis.T @ basis
