"""The matmul limit: the speed of NumPy's dense product, on the threads and instructions we use."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIZE = 2048
# OpenBLAS takes the best instruction set that the processor has, unless it is told otherwise.
_CORE_BY_ISA = {"avx2": "Haswell"}

_TIME_ON_REQUEST = f"""
import os, statistics, sys, timeit, numpy
a = numpy.random.default_rng(0).random(({SIZE}, {SIZE}), numpy.float32)
out = a @ a
if sys.platform == "linux":
    # Linux often wakes two threads on one core, which would halve the limit.
    threads, cores = os.listdir("/proc/self/task"), sorted(os.sched_getaffinity(0))
    for number, thread in enumerate(threads):
        os.sched_setaffinity(int(thread), cores[number % len(cores) :: len(threads)])
for _ in sys.stdin:
    times = timeit.repeat(lambda: numpy.matmul(a, a, out=out), number=1, repeat=3)
    print(statistics.median(times), flush=True)
"""


def _environment(threads: int, isa: str) -> dict[str, str]:
    # Inherited settings can hold the library far below its speed.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    for name in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"):
        environment[name] = str(threads)
    if isa in _CORE_BY_ISA:
        environment["OPENBLAS_CORETYPE"] = _CORE_BY_ISA[isa]
    # Its idle threads would spin for 2²⁸ cycles, into the workload's time; this allows 2²⁰.
    return environment | {"OPENBLAS_THREAD_TIMEOUT": "20"}


@contextmanager
def matmul_meter(threads: int, isa: str) -> Iterator[Callable[[], float]]:
    """A function that runs three products, in another process, and returns their median FLOP/s."""
    command, pipe = [sys.executable, "-c", _TIME_ON_REQUEST], subprocess.PIPE
    environment = _environment(threads, isa)
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as child:

        def rate() -> float:
            assert child.stdin and child.stdout
            print(file=child.stdin, flush=True)
            return 2 * SIZE**3 / float(child.stdout.readline())

        yield rate
