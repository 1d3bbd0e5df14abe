"""Task execution on a thread pool or a Dask cluster."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from threadpoolctl import ThreadpoolController
from tqdm import tqdm

#: Work that ends sooner than this many seconds shows no progress bar.
PROGRESS_DELAY = 3.0

_get_thread_pool_controller = cache(ThreadpoolController)  # its library scan takes longer than a small fit


@contextmanager
def single_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, since its idle threads busy-wait and compete with the executor's."""
    with _get_thread_pool_controller().limit(limits=1, user_api="blas"):
        yield


@dataclass(frozen=True)
class Executor:
    """Threads, or the workers of a `dask.distributed` client."""

    n_jobs: int = 1
    progress: bool = False
    client: Any = None

    @property
    def local(self) -> Self:
        """The threads of this process, for tasks that are too small to send to a cluster."""
        return replace(self, client=None)

    def track[T](self, items: Sequence[T], label: str) -> Iterable[T]:
        """Iterate, with a progress bar if it takes long."""
        return tqdm(items, desc=label, delay=PROGRESS_DELAY, leave=False) if self.progress else items

    def map[T](
        self,
        function: Callable[[Any], T],
        items: Sequence[Any],
        label: str,
        prepare: Callable[[Any], Any] = lambda item: item,
    ) -> Generator[T]:
        """Yield ``function(prepare(item))`` in the order of `items`.

        `prepare` runs in the caller's thread just before its task starts. Only one more task than
        there are workers is in flight at a time, which bounds the memory of inputs and results.
        """
        if self.client is None and min(self.n_jobs, len(items)) <= 1:  # starting a thread takes longer than small tasks
            yield from map(function, map(prepare, self.track(items, label)))
            return
        worker_count = max(sum(self.client.nthreads().values()), 1) if self.client else self.n_jobs
        pool = (
            nullcontext(self.client.get_executor(pure=False))
            if self.client
            else futures.ThreadPoolExecutor(worker_count)
        )
        with pool as executor:
            # The base class's method, since Dask's own takes no `buffersize`.
            yield from futures.Executor.map(
                executor, function, map(prepare, self.track(items, label)), buffersize=worker_count
            )
