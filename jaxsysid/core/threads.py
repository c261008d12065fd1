"""Keeping BLAS threads out of XLA's way during a direct call.

On a CPU, JAX factorises with SciPy's OpenBLAS and multiplies with its own thread pool. After even
a tiny factorisation the BLAS threads spin for milliseconds, on the cores that the next product
needs. That nearly doubles the time of a fit.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LARGE_SIDE = 1000  # From here on, threads help a factorisation more than they hinder the rest.

_lock = threading.Lock()


@functools.cache
def _libraries() -> list:
    import scipy.linalg  # noqa: F401  Loads the library that JAX will use.

    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:  # A bare checkout still works, only slower.
        return []
    return ThreadpoolController().select(internal_api="openblas").lib_controllers


@contextmanager
def quiet_blas(side: int) -> Iterator[None]:
    """Use one BLAS thread for matrices of this side, if they are small, and then restore."""
    # Only one caller at a time may save and restore, or the wrong count could be put back.
    if side >= _LARGE_SIDE or not _lock.acquire(blocking=False):
        yield
        return
    saved = []
    try:
        for library in _libraries():
            if (threads := library.num_threads) > 1:
                saved.append((library, threads))
                library.set_num_threads(1)
        yield
    finally:
        for library, threads in saved:
            library.set_num_threads(threads)
        _lock.release()
