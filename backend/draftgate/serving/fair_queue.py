"""One thread for slow jobs, shared round-robin among API keys."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

Job = Callable[[], None]


class FairQueue:
    """Keys take turns, and each key's jobs run in the order in which they came."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._lock = threading.Lock()
        # Each key's request ids and jobs, next key first. A job stays here until it has run.
        self._queues: dict[str | None, deque[tuple[str, Job]]] = {}

    def ids_of(self, key: str | None) -> list[str]:
        """Return the request ids of the key's unfinished jobs."""
        with self._lock:
            return [request_id for request_id, _ in self._queues.get(key, ())]

    def submit(self, key: str | None, request_id: str, job: Job) -> None:
        with self._lock:
            self._queues.setdefault(key, deque()).append((request_id, job))
        self._thread.submit(self._run_next)

    def close(self) -> None:
        """Return when every job has run."""
        self._thread.shutdown()

    def _run_next(self) -> None:
        with self._lock:
            key, queue = next(iter(self._queues.items()))
        try:
            queue[0][1]()
        finally:
            with self._lock:
                queue.popleft()
                del self._queues[key]
                if queue:
                    self._queues[key] = queue
