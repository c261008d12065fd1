"""One fit of a record that several processes hold, each reading only its own part.

Start it once for each process, on one machine or on many:

    python examples/distributed.py record.npy HOST:PORT PROCESSES RANK
"""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxsysid as sid

path, coordinator, processes, rank = sys.argv[1:]
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    coordinator, int(processes), int(rank), cluster_detection_method="deactivate"
)

record = np.load(path, mmap_mode="r")
over_time = NamedSharding(jax.make_mesh((jax.device_count(),), ("time",)), PartitionSpec("time"))
even = len(record) - len(record) % jax.device_count()
y = jax.make_array_from_callback((even, record.shape[1]), over_time, record[:even].__getitem__)

moments = sid.moments(y, horizon=10).update(np.array(record[even:]))
model = sid.fit_subspace(moments, order=4).model
if jax.process_index() == 0:
    print("frequencies:", *sid.modes(model).frequency)
