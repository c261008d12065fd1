"""The poles at every order, and their errors, from one decomposition of the window moments."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int
from scipy.linalg import cholesky, eig, solve_triangular

from .modal_record import WindowMoments

_ROUNDING = 1e-10  # A variance that standardised moments cannot tell from zero.


class Poles(NamedTuple):
    """One row for each conjugate pair of each model."""

    order: Int[np.ndarray, " poles"]
    rate: Complex[np.ndarray, " poles"]  # The logarithm of the pole.
    shapes: Complex[np.ndarray, "poles signals"]
    strength: Float[np.ndarray, " poles"]  # Its correlation, over the most that noise reaches.
    left: Complex[np.ndarray, "poles most"]  # The eigenvectors of `A`, padded with zeros.
    right: Complex[np.ndarray, "poles most"]

    def take(self, index: np.ndarray) -> "Poles":
        return Poles(*(column[index] for column in self))


class Decomposition:
    """`Lf^-1 Σfp Lp^-T = U S V'`, where `L L' = Σ + ridge I` and future inputs are regressed out.

    The model of order `n` is the shift of the first `n` columns of `U`, so one QR serves them all.
    """

    def __init__(self, moments: WindowMoments, ridge: float | None):
        self.moments = moments
        k, p, m = moments.layout
        past = k * (p + m)
        lower = cholesky(moments.cov + _ROUNDING * np.eye(len(moments.cov)), lower=True)
        past_root, future_root = lower[k * m : -k * p, k * m : -k * p], lower[-k * p :, k * m :]
        future_cov = future_root @ future_root.T
        variances = np.linalg.eigvalsh(future_cov)
        variances = variances[variances > 4 * _ROUNDING]
        self.ridge = _usual_ridge(future_cov, variances, p) if ridge is None else ridge
        Lp = cholesky(past_root @ past_root.T + self.ridge * np.eye(past), lower=True)
        Lf = cholesky(future_cov + self.ridge * np.eye(k * p), lower=True)

        white_past = solve_triangular(Lp, past_root, lower=True)
        white_future = solve_triangular(Lf, future_root, lower=True)
        self.U, S, Vt = np.linalg.svd(white_future[:, :past] @ white_past.T, full_matrices=False)
        self.S, self.V, self.Lp, self.Lf = np.maximum(S, _ROUNDING**2), Vt.T, Lp, Lf
        self.shifted = solve_triangular(Lf[:-p, :-p], Lf[p:] @ self.U, lower=True)
        self.Q, self.R = np.linalg.qr(self.U[:-p, : (k - 1) * p])
        self.innovations = white_future[:, past:]
        future, past_part = self.U.T @ white_future, Vt @ white_past / self.S[:, None]
        self.future_cov, self.past_cov = future @ future.T, past_part @ past_part.T

        # The norm of a random matrix at one frequency, and a margin for the best frequency.
        signals = max(len(variances) / k, 1)
        reach = np.sqrt(signals) + np.sqrt(signals + m) + 1
        self.noise_level = float(np.tanh(reach * np.sqrt(k / moments.windows)))

    def significant_states(self) -> int:
        """How many canonical pairs correlate more than noise would."""
        correlations = (np.diag(self.future_cov) * np.diag(self.past_cov)) ** -0.5
        return int(np.sum(correlations > self.noise_level))

    def poles(self, orders: Int[np.ndarray, " orders"]) -> Poles:
        """The oscillating poles of the models of these orders, ascending."""
        p, most = self.moments.layout.outputs, orders[-1]
        C, image = self.Lf[:p] @ self.U[:, :most], self.Q[:, :most].T @ self.shifted[:, :most]
        parts = []
        for n in orders:
            values, left, right = eig(solve_triangular(self._triangle(n), image[:n, :n]), left=True)
            upper = values.imag > 0
            left, right = left.T[upper].conj(), right.T[upper]
            left = left / np.sum(left * right, axis=1, keepdims=True)
            spread = _variances(left, self.future_cov) * _variances(right, self.past_cov)
            padding = (0, 0), (0, most - n)
            parts.append(
                Poles(
                    np.full(upper.sum(), n),
                    np.log(values[upper]),
                    right @ C[:, :n].T,
                    spread**-0.5 / self.noise_level,
                    np.pad(left, padding),
                    np.pad(right, padding),
                )
            )
        return Poles(*map(np.concatenate, zip(*parts, strict=True)))

    def _triangle(self, n: int) -> Float[np.ndarray, "n n"]:
        """The leading block of `R`, kept regular for a state that only the last sample shows."""
        R = self.R[:n, :n]
        return R + np.diag(_ROUNDING * (np.abs(np.diag(R)) < _ROUNDING))

    def rate_errors(self, poles: Poles) -> tuple[Float[np.ndarray, " poles"], np.ndarray]:
        """`E |e|^2` and `E e^2` for the error `e` of each rate, to first order in the moments.

        A pole errs by the mean over the windows of `(a' future) (b' past)`. Here `a` cancels the
        state, so the first factor is a moving average of coming innovations, and the variance is
        the sum over the lags of the product of the two factors' autocovariances.
        """
        cov, (k, p, m), count, overlap = self.moments
        most, value = poles.left.shape[1], np.exp(poles.rate)[:, None]
        rows = solve_triangular(self._triangle(most), poles.left.T, trans=1).T
        rows = np.where(np.arange(most) < poles.order[:, None], rows, 0) @ self.Q[:, :most].T
        later = solve_triangular(self.Lf[:-p, :-p], rows.T, lower=True, trans=1).T @ self.Lf[p:]
        a = (later / value - np.pad(rows, ((0, 0), (0, p)))) @ self.innovations
        b = (poles.right / self.S[:most]) @ self.V[:, :most].T
        b = solve_triangular(self.Lp, b.T, lower=True, trans=1).T

        place = np.argsort(self.moments.layout.columns)
        past = k * (p + m)
        spanning = b @ cov[np.ix_(place[:past], place)]
        # The lags are those of the past as it is, and the size that of what future inputs leave.
        share = (
            _variances(poles.right, self.past_cov) / np.sum(spanning[:, :past] * b.conj(), 1).real
        )
        weight = np.r_[1, 2 * overlap[1:]] / (count - past - k * m)

        def moment(turn: np.ufunc) -> np.ndarray:
            noise = _lagged(np.pad(a, ((0, 0), (0, k * p))), turn(a), p, k)
            return share * (noise * _lagged(spanning, turn(b), p + m, k) @ weight)

        return moment(np.conj).real, moment(np.positive)


def _usual_ridge(cov: np.ndarray, variances: np.ndarray, outputs: int) -> float:
    """The variance of the noise, or ten times that for a record with a stop band.

    Most directions of a window hold no mode, so the median of their variances is the noise's. An
    anti-alias filter is very predictable, and the larger ridge ranks its states after the modes.
    """
    if not variances.size:
        return 1.0
    floor, horizon = float(np.median(variances)), len(cov) // outputs
    taper = np.blackman(horizon + 2)[1:-1] * (-1.0) ** np.arange(horizon)
    fastest = np.kron(taper / np.linalg.norm(taper), np.eye(outputs))
    return 10 * floor if np.sum((fastest @ cov) * fastest) < floor * outputs / 30 else floor


def _variances(rows: Complex[np.ndarray, "rows n"], cov: np.ndarray) -> Float[np.ndarray, " rows"]:
    n = rows.shape[1]
    return np.sum((rows @ cov[:n, :n]) * rows.conj(), axis=1).real


def _lagged(long: np.ndarray, short: np.ndarray, stride: int, lags: int) -> np.ndarray:
    """Row by row, the product of `short` with `long` from each of `lags` places on."""
    spans = np.lib.stride_tricks.sliding_window_view(long, short.shape[1], axis=1)
    return np.einsum("rlw,rw->rl", spans[:, : lags * stride : stride], short)
