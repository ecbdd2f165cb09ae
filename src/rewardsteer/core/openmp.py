"""The OpenMP threads that torch starts."""

import ctypes
import functools
import sys
from typing import Any


@functools.cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def openmp_function(name: str) -> Any:
    """A function of the OpenMP library that torch has loaded, or None where its symbols cannot be seen."""
    return getattr(_process(), name, None) if sys.platform == "linux" else None


def release_openmp_threads() -> None:
    """End the OpenMP workers that torch started for this thread; it starts them again when needed.

    Each thread that uses torch gets its own workers. Once there are more of them than cores, GNU OpenMP sleeps
    between operators instead of spinning, which slows every small matrix product.
    """
    if pause := openmp_function("omp_pause_resource_all"):
        pause(1)  # omp_pause_soft
