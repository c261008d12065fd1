"""Trials stacked for `vmap`, as the inference kernels read them, and their results unstacked."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core.bridge import bridge_with_doubt
from ..core.calls import known_complete, run
from ..core.data import Data, as_data, refuse_empty_channels, refuse_infinities
from ..core.labels import Labels, combined
from ..core.model import Model, unlabelled
from ..core.record import join, padded_length
from ..core.routes import is_compiled, rarely


class Trial(NamedTuple):
    """One trial, or a stack of them. Rows from `length` on are padding."""

    y: Float[Array, "*stack time outputs"]
    u: Float[Array, "*stack time inputs"]
    length: Int[Any, "*stack"]
    doubt: Float[Array, "*stack time inputs"] | None = None  # The variance of guessed inputs.

    @property
    def is_real(self) -> Bool[Array, "*stack time"]:
        return jnp.arange(self.y.shape[-2]) < self.length[..., None]


def seen(trials: Trial) -> Bool[Array, "stack time outputs"]:
    """Which outputs were measured."""
    return ~jnp.isnan(trials.y) & trials.is_real[..., None]


def total(stacks: list[Float[Array, "stack time channels"]]) -> Float[Array, " channels"]:
    """The sum over trials and time."""
    return jnp.stack([x.sum((0, 1)) for x in stacks]).sum(0)


class PerTrial(list):
    """A list with one result a trial. `results.mean` is the list of their means."""

    def __getattr__(self, name: str) -> list:
        if name.startswith("_"):
            raise AttributeError(name)
        return [getattr(result, name) for result in self]

    def to_frame(self, *args: Any, **options: Any) -> list:
        """One frame a trial."""
        return [result.to_frame(*args, **options) for result in self]


jax.tree_util.register_pytree_node(PerTrial, lambda x: (list(x), None), lambda _, x: PerTrial(x))


def data_for(model: Model, data: Any, name: str = "data") -> Data:
    """Convert `data`, and check that it has the model's channels: by name, if both have names."""
    data = as_data(data, name, like=model.labels)
    if data.n_outputs != model.n_outputs:
        raise ValueError(
            f"The model has {model.n_outputs} outputs, but {name} has {data.lengths[0]} samples of "
            f"{data.n_outputs} channels. Pass the model's channels, as (time, channel)."
        )
    if data.n_inputs != model.n_inputs:
        remedy = f"Pass {name}=Data(y, u)" if model.n_inputs else "Pass the outputs alone"
        raise ValueError(
            f"The model has {model.n_inputs} inputs, but {name} has {data.n_inputs}. "
            f"{remedy}, as the model was fitted."
        )
    if not known_complete(data):
        refuse_infinities(data)
        refuse_empty_channels(data, some_outputs_suffice=True)
    return data


def labels_of(model: Model, data: Data) -> Labels:
    """The labels of a result: those of the model, and of the data where the model has none."""
    return combined(model.labels, data.labels)


def _groups(lengths: list[int]) -> list[list[int]]:
    """Group the trials, longest first, so that padding at most triples the work."""
    groups: list[list[int]] = []
    total = 0
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        total += lengths[i]
        if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= 3 * total:
            groups[-1].append(i)
        else:
            groups.append([i])
            total = lengths[i]
    return [sorted(group) for group in groups]


def stack(data: Data) -> list[Trial]:
    """Stack the trials, in as few groups of similar length as will do."""
    trials, lengths = data.trials, data.lengths
    on_host = not any(isinstance(x, jax.Array) for trial in trials for x in trial)
    stacks = []
    for group in _groups(lengths):
        size = max(lengths[i] for i in group)
        if on_host:
            size = padded_length(size, len(group) * (data.n_outputs + data.n_inputs))
        y, u = (stack_arrays([join((trials[i][k],), size) for i in group]) for k in (0, 1))
        stacks.append(Trial(y, u, np.array([lengths[i] for i in group], np.int32)))
    return stacks


def stack_arrays(arrays: list) -> Any:
    """Stack, in JAX only if some array is there already."""
    if len(arrays) == 1:
        return arrays[0][None]
    return (jnp if any(isinstance(x, jax.Array) for x in arrays) else np).stack(arrays)


def stack_like(data: Data, arrays: list) -> list:
    """Stack one array a trial, in the groups of `stack`."""
    return [stack_arrays([arrays[i] for i in group]) for group in _groups(data.lengths)]


def unstack(data: Data, stacks: list[PyTree], *, per_sample: bool = True) -> Any:
    """Undo `stack` on a kernel's results: one result, or a list if the data is a list."""
    lengths = data.lengths
    results = PerTrial([None] * len(lengths))
    for group, result in zip(_groups(lengths), stacks, strict=True):
        for row, i in enumerate(group):
            index = (row, slice(lengths[i])) if per_sample else (row,)
            results[i] = jax.tree.map(lambda x, index=index: x[index], result)
    return results if isinstance(data.y, list) else results[0]


def run_on_trials(
    kernel: Callable, model: Model, data: Data, *args: PyTree, each: str | None, **static: Any
) -> Any:
    """Run `kernel(model, stacks, *args)`, which must make no gaps of its own.

    Its results are unstacked if there is one for `each` "sample" or "trial", rather than None.
    """
    model, ((y, u), *others) = unlabelled(model), data.trials
    if others or not isinstance(y, jax.Array):
        result = run(kernel, model, stack(data), *args, gaps_in=data, **static)
        return unstack(data, result, per_sample=each == "sample") if each else result
    # Outside the compiled program, adding and removing the axis would each copy a JAX array.
    trial = Trial(y, u, np.array(len(y), np.int32))
    result = run(
        _on_lone_trial, model, trial, *args, gaps_in=data, inner=kernel, each=each, **static
    )
    return PerTrial([result]) if each and isinstance(data.y, list) else result


def _on_lone_trial(
    model: Model, trial: Trial, *args: PyTree, inner: Callable, each: str | None, **static: Any
) -> PyTree:
    result = inner(model, [jax.tree.map(lambda x: x[None], trial)], *args, **static)
    return jax.tree.map(lambda x: x[0], result[0]) if each else result


def deviations(model: Model, trials: Trial) -> Trial:
    """Take the offsets off a stack of trials, and bridge the gaps in its inputs."""
    real = trials.is_real[..., None]
    u, doubt = trials.u - model.u_offset, None
    if model.n_inputs:
        measured = jnp.where(real, u, jnp.nan)
        bridged = partial(jax.vmap(bridge_with_doubt), measured)
        u, doubt = rarely("gaps", jnp.isnan(u).any(), bridged, lambda: (u, jnp.zeros_like(u)))
        doubt = jnp.where(real, doubt, 0) if is_compiled("gaps") else None
    y = jnp.where(real, trials.y - model.y_offset, 0)
    return Trial(y, jnp.where(real, u, 0), trials.length, doubt)


def each_trial(function: Callable, *stacks: PyTree) -> PyTree:
    """`vmap` over a stack, except that a lone trial keeps its faster unbatched loops."""
    if len(jax.tree.leaves(stacks)[0]) > 1:
        return jax.vmap(function)(*stacks)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], stacks)))
