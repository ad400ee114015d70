"""The thread budget of inference, and its division among workers and libraries."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import cv2
from threadpoolctl import ThreadpoolController

from keras_mmunfold.errors import check_range

_MAX_WORKERS = 4  # Each holds an interpreter's workspace, of up to 250 MB.
_STRIP_VALUE_COUNT = 2**19  # A strip of this many values fits in the CPU cache.
_configured_thread_count: int | None = None


def set_threads(threads: int | None = None) -> None:
    """Set the number of threads that networks and filters use, in the whole process.

    Args:
        threads: From 1 to 1024. None restores the default: the processors that this process may
            use, within a container's quota.

    Raises:
        InputError: `threads` is out of range.
    """
    global _configured_thread_count
    if threads is not None:
        check_range("threads", threads, 1, 1024)
    _configured_thread_count = threads
    cv2.setNumThreads(get_thread_count())


def get_thread_count() -> int:
    """Get the thread budget.

    Returns:
        The value of `set_threads`, or else the processor count within affinity and cgroup limits.
    """
    return _configured_thread_count or cv2.getNumberOfCPUs()


class _Worker(threading.local):
    """The calling thread's index in a `prefetch_map` and its thread count, or 0 outside one."""

    index, thread_count = 0, 0


_worker = _Worker()


def get_worker_slot() -> tuple[int, int]:
    """Identify the calling thread.

    Returns:
        Its worker index, or 0 outside `prefetch_map`, and the thread count for its interpreter.
    """
    return _worker.index, _worker.thread_count or get_thread_count()


def prefetch_map[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item]
) -> Iterator[Output]:
    """`map` on several workers that divide the threads, while the caller consumes the outputs.

    One interpreter for each worker is faster than one that all share: it needs no barrier after
    each operator, and does not stall while another thread prepares or writes a tile.

    Args:
        function: A thread-safe function of one item.
        items: The inputs. At most one more than the worker count is processed ahead of the caller.

    Yields:
        The outputs, in the order of `items`.
    """
    thread_count = get_thread_count()
    candidates = range(min(thread_count, len(items), _MAX_WORKERS), 1, -1)
    if not candidates:
        yield from map(function, items)
        return
    worker_count = min(candidates, key=lambda workers: thread_count % workers)
    indices = itertools.count(1)

    def initialize_worker() -> None:
        _worker.index, _worker.thread_count = next(indices), thread_count // worker_count

    with ThreadPoolExecutor(worker_count, initializer=initialize_worker) as pool:
        yield from pool.map(function, items, buffersize=worker_count + 1)


def process_strips(function: Callable[[slice | None], None], height: int, row_length: int) -> None:
    """Process an array in strips that fit in the CPU cache, in parallel outside a worker.

    Args:
        function: A thread-safe function of a strip's rows. None stands for all rows.
        height: The number of rows.
        row_length: The number of values in each row.
    """
    step = -(-_STRIP_VALUE_COUNT // row_length)
    strips: list[slice | None] = [slice(y, y + step) for y in range(0, height, step)]
    is_worker = _worker.index > 0  # Then the other threads process other tiles.
    list((map if is_worker else prefetch_map)(function, strips if len(strips) > 2 else [None]))


_get_threadpool_controller = cache(ThreadpoolController)


class _BlasLimit:
    """A reference-counted limit. It applies to the whole process, so the last user removes it."""

    def __init__(self) -> None:
        self.lock, self.reference_count, self.exit_stack = threading.Lock(), 0, ExitStack()


_blas_limit = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_blas_limit, "lock", threading.Lock()))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread.

    The matrix products of inference are small. After each one, BLAS's other threads would
    busy-wait on the cores that the network needs.

    Yields:
        Nothing. The limit holds until every concurrent context has exited.
    """
    with _blas_limit.lock:
        if not _blas_limit.reference_count:
            limit = _get_threadpool_controller().limit(limits=1, user_api="blas")
            _blas_limit.exit_stack.enter_context(limit)
        _blas_limit.reference_count += 1
    try:
        yield
    finally:
        with _blas_limit.lock:
            _blas_limit.reference_count -= 1
            if not _blas_limit.reference_count:
                _blas_limit.exit_stack.close()
