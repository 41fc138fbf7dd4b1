"""Maps a function that releases the GIL over an iterable, on several threads and in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def map_in_threads[T, R](
    function: Callable[[T], R], tasks: Iterable[T], worker_count: int
) -> Generator[R]:
    """Yields `function(task)` for each of `tasks`, computed ahead on `worker_count` threads.

    The threads end when the generator ends or is closed, so none is pickled or forked with a
    loader. One more task than there are threads is pending, which bounds the memory of results.
    """
    executor = ThreadPoolExecutor(worker_count, "jbatch-worker")
    pending: deque[Future[R]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(function, task))
            if len(pending) > worker_count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close this generator on a worker, which cannot join itself.
        executor.shutdown(wait=False, cancel_futures=True)
