"""Runs an iterator ahead of its consumer, on one thread."""

import contextvars
import sys
import threading
from collections.abc import Generator, Iterator
from queue import SimpleQueue
from typing import Any

import jax
import jax.experimental

# Long enough for a gather to finish. A thread that is blocked in the source is abandoned.
_JOIN_TIMEOUT_SECONDS = 0.2
# Before JAX 0.8, `enable_x64` is in `jax.experimental`.
_enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


def prefetch_iterator[T](items: Iterator[T], depth: int) -> Generator[T]:
    """Yields `items`, keeping up to `depth` ready. An exception is raised in place of its item.

    The thread ends when the generator ends or is closed, as by `break` or Ctrl-C. It is a daemon,
    so a thread that is blocked in the source delays neither that nor the interpreter's exit.
    """
    queue: SimpleQueue[tuple[T] | BaseException | None] = SimpleQueue()
    free_slots = threading.Semaphore(depth)
    closed = threading.Event()
    config: Any = jax.config  # JAX's contexts apply only to the thread that entered them.
    is_x64_enabled = config.jax_enable_x64
    default_device = config.jax_default_device

    def produce_items() -> None:
        try:
            with _enable_x64(is_x64_enabled), jax.default_device(default_device):
                while free_slots.acquire() and not closed.is_set():
                    queue.put((next(items),))
        except StopIteration:
            queue.put(None)
            closed.wait()
        except BaseException as error:
            queue.put(error)

    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=[produce_items], name="jbatch-prefetch", daemon=True)
    is_finalizing = sys.is_finalizing  # Module globals may be cleared when this generator closes.
    thread.start()
    try:
        for item in iter(queue.get, None):
            if isinstance(item, BaseException):
                raise item
            free_slots.release()
            yield item[0]
    finally:
        if not is_finalizing():  # Python does not join threads at shutdown.
            closed.set()
            free_slots.release()
            if thread is not threading.current_thread():
                thread.join(_JOIN_TIMEOUT_SECONDS)
