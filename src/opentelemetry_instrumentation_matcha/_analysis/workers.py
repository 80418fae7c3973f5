"""Spreads a function's calls over the machine's cores, with only a few inputs and results in memory at a time."""

from __future__ import annotations

import collections
import concurrent.futures
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_MOST_WORKERS = 8  # a login node is shared
_TASKS_PER_WORKER = 3  # so that none waits while its results are taken in
_LEAST_TASKS = 3  # fewer are usually done before workers would have started

Task = TypeVar("Task")
Result = TypeVar("Result")


def map_on_cores(function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """Yield the result of each task, in order. Raises BrokenExecutor if a worker is killed.

    Workers are forked, so that they start at once and can read the shell's pipes. That is safe only on Linux.
    """
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if sys.platform == "linux" else 1
    first = list(itertools.islice(tasks := iter(tasks), _LEAST_TASKS))
    tasks = itertools.chain(first, tasks)
    if workers == 1 or len(first) < _LEAST_TASKS:
        yield from map(function, tasks)
        return
    pool = concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent)
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) == workers * _TASKS_PER_WORKER:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Make a worker end silently at Ctrl-C, and with its parent however that dies."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=wait, daemon=True).start()
