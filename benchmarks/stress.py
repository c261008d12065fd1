"""Every estimator on generated awkward records, and on each public record with its defaults.

`stress.py generated 5000 [estimator ...]` prints each outcome that is not right, and then a count.
`stress.py records [record ...] [estimator ...]` prints every outcome. JAXSYSID_DATA is the folder
of the records.
"""

import os
import sys
import time
from collections import Counter
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import numpy as np
from harness import RECORDS

import jaxsysid as sid
from tests.hard_cases import ESTIMATORS, case, verdict

# The slow ones see only every so many cases.
EVERY = {"identify": 25, "refine": 5, "sweep_subspace": 3}


def generated(count, *names):
    for name in names or ESTIMATORS:
        outcomes, reasons, began = Counter(), Counter(), time.perf_counter()
        for seed in range(0, int(count), EVERY.get(name, 1)):
            each = case(seed)
            if name == "fit_pcca" and each.train.n_inputs:  # It has no place for them.
                continue
            outcome, reason = verdict(name, each)
            outcomes[outcome] += 1
            if outcome == "refused":
                reasons[each.kind, " ".join(reason.split()[:3])] += 1
            if outcome == "wrong":
                shape = each.train.n_outputs, each.train.n_inputs
                print(f"  {name}, seed {seed}, {each.kind}, {shape}: {reason}")
        print(f"{name}: {dict(outcomes)} in {time.perf_counter() - began:.0f} s; {dict(reasons)}")
        jax.clear_caches()


def public_record(path):
    arrays = np.load(path)
    trials = [arrays[key] for key in arrays if key[0] == "y" and key[1:].isdigit()]
    return sid.Data(trials or arrays["y"], arrays.get("u"))


def records(*names):
    """A model is right if it is finite, and predicts its record a step ahead beyond the mean."""
    shape = {"order": 2, "horizon": 3}
    estimators = {
        "fit_dmd": sid.fit_dmd,
        "sweep_dmd": sid.sweep_dmd,
        "fit_subspace": sid.fit_subspace,
        "sweep_subspace": sid.sweep_subspace,
        "fit_pcca": lambda data: sid.fit_pcca(data, **shape),
        "refine_pcca": lambda data: sid.refine_pcca(sid.fit_pcca(data, **shape).model, data),
        "refine": lambda data: sid.refine(sid.fit_subspace(data, **shape).model, data),
        "fit_mixture": lambda d: sid.fit_mixture(d, components=2, key=jax.random.key(0), **shape),
        "find_modes": sid.find_modes,
        "identify": sid.identify,
    }
    paths = [RECORDS / f"{name}.npz" for name in names if name not in estimators]
    chosen = [name for name in names if name in estimators] or estimators
    for path in paths or sorted(RECORDS.glob("*.npz")):
        data = public_record(path)
        for name in chosen:
            began = time.perf_counter()
            try:
                result = estimators[name](data)
            except ValueError as refusal:
                print(f"{path.stem}, {name}: refused: {refusal}")
                continue
            seconds = time.perf_counter() - began
            if name == "find_modes":
                right = np.isfinite([result.frequency, result.damping_std]).all()
                fact = f"{len(result.frequency)} modes"
            else:
                score = np.median(sid.score(result.model, data, steps=1))
                right, fact = score > 0, f"score {score:.1f}"
            print(f"{path.stem}, {name}: {'right' if right else 'WRONG'}, {fact}, {seconds:.1f} s")
        jax.clear_caches()


if __name__ == "__main__":
    {"generated": generated, "records": records}[sys.argv[1]](*sys.argv[2:])
