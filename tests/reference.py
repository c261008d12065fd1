"""Dense NumPy and SciPy formulas that share no code with the library."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import block_diag, solve_discrete_lyapunov
from scipy.optimize import linear_sum_assignment

import jaxsysid as sid


def windows(trials, length):
    """All complete windows, as (window, sample, channel)."""
    parts = [sliding_window_view(z, length, 0).swapaxes(1, 2) for z in trials if len(z) >= length]
    stacked = np.concatenate(parts)
    return stacked[~np.isnan(stacked).any((1, 2))]


def dmd(ys, us=None, *, ridge=0.0, rank=None, delays=1, center=False):
    """The top block rows of A and of B."""
    us = us or [np.zeros((len(y), 0)) for y in ys]
    if center:
        ys, us = ([x - np.nanmean(np.concatenate(xs), 0) for x in xs] for xs in (ys, us))
    rows = [
        np.r_[y[t - delays : t][::-1].ravel(), u[t - delays : t][::-1].ravel(), y[t]]
        for y, u in zip(ys, us, strict=True)
        for t in range(delays, len(y))
    ]
    p = ys[0].shape[1]
    rows = np.array([row for row in rows if not np.isnan(row).any()])
    U, s, Vt = np.linalg.svd(rows[:, :-p], full_matrices=False)
    keep = min(rank or len(s), np.sum(s > 1e-12 * s[0]))
    W = (rows[:, -p:].T @ U[:, :keep] * (s / (s**2 + ridge + 1e-300))[:keep]) @ Vt[:keep]
    return W[:, : delays * p], W[:, delays * p :]


def past_and_future(ys, horizon, us=None):
    """Centred windows, the past newest first, with any future inputs regressed out."""
    p = ys[0].shape[1]
    z = windows([np.hstack(pair) for pair in zip(ys, us, strict=True)] if us else ys, 2 * horizon)
    z = z - z.mean(0)
    flat = lambda x: x.reshape(len(z), -1)  # noqa: E731
    back, ahead = z[:, horizon - 1 :: -1], z[:, horizon:]
    past, future = np.hstack([flat(back[..., :p]), flat(back[..., p:])]), flat(ahead[..., :p])
    if us:
        basis = np.linalg.qr(flat(ahead[..., p:]))[0]
        past, future = (x - basis @ (basis.T @ x) for x in (past, future))
    return past, future


def correlations(a, b):
    return np.linalg.svd(np.linalg.qr(a)[0].T @ np.linalg.qr(b)[0], compute_uv=False)


def pole_error(A, truth):
    """The largest distance between matched eigenvalues."""
    distance = np.abs(np.linalg.eigvals(A)[:, None] - np.linalg.eigvals(truth))
    return distance[linear_sum_assignment(distance)].max()


def impulse_response(model, steps=30):
    powers = [np.linalg.matrix_power(model.A, t) for t in range(steps)]
    return np.array([model.D] + [model.C @ power @ model.B for power in powers])


def dense_R(model):
    return np.diag(model.R) if model.R.ndim == 1 else model.R


def autocovariance(model, lags=15):
    """Of the part of the output that the noise drives."""
    P = solve_discrete_lyapunov(model.A, model.Q)
    G = model.A @ P @ model.C.T + model.S
    later = [model.C @ np.linalg.matrix_power(model.A, t) @ G for t in range(lags)]
    return np.array([model.C @ P @ model.C.T + dense_R(model), *later])


def general_model(rng, order=3, outputs=2, inputs=1, radius=0.9, diagonal=False):
    """A model with correlated noise and offsets."""
    A = rng.standard_normal((order, order))
    root = rng.standard_normal((order + outputs, order + outputs + 2)) / 2
    if diagonal:
        root[order:] = np.eye(outputs, root.shape[1]) * rng.uniform(0.5, 2, (outputs, 1))
    noise = root @ root.T
    return sid.StateSpace(
        A=A * radius / np.abs(np.linalg.eigvals(A)).max(),
        B=rng.standard_normal((order, inputs)),
        C=rng.standard_normal((outputs, order)),
        D=rng.standard_normal((outputs, inputs)),
        Q=noise[:order, :order],
        R=np.diag(noise)[order:] if diagonal else noise[order:, order:],
        S=noise[:order, order:],
        y_offset=rng.standard_normal(outputs),
        u_offset=rng.standard_normal(inputs),
    )


class JointGaussian:
    """All the states and outputs of a record, as one Gaussian vector."""

    def __init__(self, model, u, x0=None, P0=None):
        n, p, T = model.order, model.n_outputs, len(u)
        u = u - model.u_offset
        P0 = solve_discrete_lyapunov(model.A, model.Q) if P0 is None else P0
        noise = np.block([[model.Q, model.S], [model.S.T, dense_R(model)]])
        sources = block_diag(P0, *[noise] * T)
        pick = np.eye(len(sources))
        x, mean, rows, means = pick[:n], np.zeros(n) if x0 is None else x0, [], []
        for t in range(T):
            w, v = np.split(pick[n + t * (n + p) :][: n + p], [n])
            rows += [x, model.C @ x + v]
            means += [mean, model.C @ mean + model.D @ u[t] + model.y_offset]
            x, mean = model.A @ x + w, model.A @ mean + model.B @ u[t]
        rows = np.concatenate(rows)
        self.mean, self.cov = np.concatenate(means), rows @ sources @ rows.T
        self.x, self.y = np.split(np.arange(len(rows)).reshape(T, n + p), [n], axis=1)

    def given(self, y):
        """The mean and covariance of everything, given these first outputs."""
        seen = self.y[: len(y)][~np.isnan(y)]
        gain = np.linalg.solve(self.cov[np.ix_(seen, seen)], self.cov[seen]).T
        return self.mean + gain @ (y[~np.isnan(y)] - self.mean[seen]), self.cov - gain @ self.cov[
            seen
        ]

    def log_density(self, y):
        seen = self.y[: len(y)][~np.isnan(y)]
        cov, error = self.cov[np.ix_(seen, seen)], y[~np.isnan(y)] - self.mean[seen]
        return -(error @ np.linalg.solve(cov, error) + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2


def with_gaps(rng, x, share):
    return np.where(rng.random(x.shape) < share, np.nan, x)


def free_response(A, C, x0, steps):
    return np.array([C @ np.linalg.matrix_power(A, t) @ x0 for t in range(steps)])


def rotation(radius, angle):
    return radius * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
