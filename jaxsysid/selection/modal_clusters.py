"""From the poles of many models to the modes that persist among them."""

import numpy as np
from jaxtyping import Float, Int

from .modal_poles import Poles

Members = Int[np.ndarray, " members"]

_PERSISTENCE = 0.4  # The share of the orders at which a mode must show.
_SHAPE_TOLERANCE = 0.1


def persistent_groups(poles: Poles, orders: int, windows: int) -> list[Members]:
    """The groups of like poles, one an order, that persist and stand out from the noise."""
    distance = _distances(poles, windows)
    closeness = np.maximum(1 - distance, 0)
    density, free = closeness.sum(1), np.ones(len(distance), bool)
    groups: list[Members] = []
    while free.any():
        centre = np.argmax(np.where(free, density, -1))
        near = np.flatnonzero(free & (distance[centre] < 1))
        near = near[np.argsort(distance[centre, near], kind="stable")]
        members = near[np.unique(poles.order[near], return_index=True)[1]]
        free[members] = free[centre] = False
        density -= closeness[members].sum(0)
        persists = len(members) >= _PERSISTENCE * orders and np.sum(poles.strength[members] > 1) > 1
        # High orders split a mode in two, of one shape and within one peak.
        if persists and not any(np.median(distance[centre, group]) < 2 for group in groups):
            groups.append(members)
    return groups


def clearest(poles: Poles, members: Members) -> Members:
    """The half of a group that noise disturbs least, strongest first."""
    strength = poles.strength[members]
    return members[np.argsort(-strength)[: min(np.sum(strength > 1), (len(members) + 1) // 2)]]


def _distances(poles: Poles, windows: int) -> Float[np.ndarray, "poles poles"]:
    """Under 1 for two poles that could be the same mode, by their places and their shapes."""
    decay = np.abs(poles.rate.real)
    # A part of the peak's width, twice the least error of any estimate, and a floor.
    reach = 0.3 * decay + 2 * np.sqrt(decay / windows) + 1e-3 * np.abs(poles.rate)
    apart = np.abs(poles.rate - poles.rate[:, None]) / np.minimum(reach, reach[:, None])
    size = np.linalg.norm(poles.shapes, axis=1, keepdims=True)
    unit = poles.shapes / np.where(size > 0, size, 1)
    return np.hypot(apart, (1 - np.abs(unit @ unit.conj().T) ** 2) / _SHAPE_TOLERANCE)
