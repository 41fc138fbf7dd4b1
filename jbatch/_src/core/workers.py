"""A process pool that maps one function over tasks and yields the results in order."""

import hashlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any

import cloudpickle
import jax

from jbatch._src.core.worker_state import deserialize_function, serialize_function

_PENDING_TASKS_PER_WORKER = 3
_submit_lock = threading.Lock()
# In a worker process, the function to run. It stays pickled until the first task.
_worker_function: Callable[[object], object] | bytes = b""


def _reset_submit_lock() -> None:
    global _submit_lock
    _submit_lock = threading.Lock()


if hasattr(os, "register_at_fork"):  # The thread that holds the lock does not survive a fork.
    os.register_at_fork(after_in_child=_reset_submit_lock)


class _Workers:
    """Processes that run one serialized function, and stop when this object is garbage-collected.

    Args:
        data: The result of `serialize_function`.
        worker_count: The number of processes.
        enable_x64: The value of `jax_enable_x64` in the processes.
    """

    def __init__(self, data: bytes, worker_count: int, enable_x64: bool) -> None:
        context = multiprocessing.get_context("spawn")
        # The function is sent through a queue, because a large initializer argument would make
        # each process start wait for the previous one.
        function_queue = context.Queue()
        function_queue.cancel_join_thread()
        for _ in range(worker_count):
            function_queue.put(data)
        self._executor = ProcessPoolExecutor(
            worker_count, context, _initialize_worker, (function_queue, enable_x64)
        )
        self.parent_pid = os.getpid()
        self.close = weakref.finalize(self, _shut_down_executor, self._executor, self.parent_pid)

    def submit_task(self, task: object) -> Future[bytes]:
        """Schedules `_run_task(task)`, and returns its future."""
        with _submit_lock:
            # `submit` may spawn a process, which would re-run the script found in `__main__`.
            main_module = sys.modules["__main__"]
            sys.modules["__main__"] = types.ModuleType("__main__")
            try:
                return self._executor.submit(_run_task, task)
            finally:
                sys.modules["__main__"] = main_module


def _shut_down_executor(executor: ProcessPoolExecutor, parent_pid: int) -> None:
    if os.getpid() == parent_pid:  # A forked copy must not signal the parent's executor.
        executor.shutdown(wait=False, cancel_futures=True)


class WorkerPool[T, R]:
    """Worker processes that start on first use and stop when this object is garbage-collected.

    Workers are spawned, because JAX's threads do not survive a fork. They do not re-run the main
    script. They are replaced if the function's state has changed since the previous `map`, if
    they died while idle, or after this process forks.

    Args:
        function: The function to apply to each task. It is serialized with cloudpickle, so it may
            be a lambda or be defined in a notebook.
        worker_count: The number of processes.
    """

    def __init__(self, function: Callable[[T], R], worker_count: int) -> None:
        self._function = function
        self._worker_count = worker_count
        self._workers: _Workers | None = None
        self._workers_key: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return WorkerPool, (self._function, self._worker_count)

    def _get_workers(self) -> tuple[_Workers, bool]:
        """Returns workers that have the function's current state, and whether they are reused."""
        data = serialize_function(self._function)
        enable_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]  # JAX adds its options at run time.
        key = (os.getpid(), enable_x64, hashlib.sha256(data).digest())
        with _submit_lock:
            if self._workers is not None and key == self._workers_key:
                return self._workers, True
            self._workers = _Workers(data, self._worker_count, enable_x64)
            self._workers_key = key
            return self._workers, False

    def map(self, tasks: Iterable[T]) -> Iterator[R]:
        """Yields `function(task)` for each of `tasks`, keeping a few tasks per worker pending."""
        task_iterator = iter(tasks)
        max_pending = _PENDING_TASKS_PER_WORKER * self._worker_count
        pending: deque[T] = deque()
        futures: deque[Future[bytes]] = deque()  # For a prefix of `pending`.
        workers, may_retry = self._get_workers()
        try:
            while True:
                pending.extend(islice(task_iterator, max_pending - len(pending)))
                if not pending:
                    return
                if workers.parent_pid != os.getpid():
                    futures.clear()
                    workers, may_retry = self._get_workers()
                try:
                    futures.extend(map(workers.submit_task, islice(pending, len(futures), None)))
                    data = futures.popleft().result()
                except BrokenProcessPool as error:
                    if self._workers is workers:
                        self._workers = None
                    if not may_retry:
                        raise RuntimeError(
                            "A worker process died, for example by running out of memory or by a "
                            "crash in native code. Use workers=0 to locate the failure."
                        ) from error
                    futures.clear()  # Reused workers may have been killed while idle.
                    workers, may_retry = self._get_workers()
                    continue
                may_retry = False
                pending.popleft()
                yield _load_result(data)
        finally:
            for future in futures:
                future.cancel()

    def close(self) -> None:
        """Cancels pending tasks, and stops the workers once their running tasks finish."""
        if self._workers is not None:
            self._workers.close()
            self._workers = None


def _load_result(data: bytes) -> Any:
    """Returns the result of a `_run_task` call, or raises its exception."""
    failed, value = cloudpickle.loads(data)
    if failed:
        raise value
    return value


def _initialize_worker(function_queue: "multiprocessing.Queue[bytes]", enable_x64: bool) -> None:
    global _worker_function
    # Ctrl-C reaches the whole process group. Only the parent decides whether to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A worker must neither claim the accelerator nor outlive a killed parent.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", enable_x64)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_function = function_queue.get()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _run_task(task: object) -> bytes:
    """Returns the pickled pair `(False, result)`, or `(True, exception)` if the task raises."""
    global _worker_function
    try:
        if isinstance(_worker_function, bytes):
            _worker_function = deserialize_function(_worker_function)
        return cloudpickle.dumps((False, _worker_function(task)))  # type: ignore[operator]  # Unpickled above.
    except Exception as error:
        traceback_note = f"In a worker process:\n{traceback.format_exc()}"
        error.add_note(traceback_note)
        try:
            pickled_error = cloudpickle.dumps((True, error))
            cloudpickle.loads(pickled_error)
        except Exception:  # Not every exception can be reconstructed from its `args`.
            pickled_error = cloudpickle.dumps((True, RuntimeError(traceback_note)))
        return pickled_error
