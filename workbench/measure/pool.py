"""A Pool: members that each do one job at a time, such as the cards of a machine or the nodes of a cluster."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from typing import Generic, TypeVar

Member = TypeVar("Member")
Job = TypeVar("Job")
Result = TypeVar("Result")


class Pool(Generic[Member]):
    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self._free = list(members)  # the latest to be used comes first: it is the likeliest to be prepared
        self._changed = threading.Condition()
        self._threads = ThreadPoolExecutor(len(members))

    @contextmanager
    def acquire(self, fit: Callable[[Member], bool] = lambda _: True) -> Iterator[Member]:
        """Waits for a fit one to be free. If none is fit, any will come."""

        def choices() -> list[Member]:
            return list(filter(fit, self._free)) if any(map(fit, self.members)) else self._free

        with self._changed:
            self._free.remove(member := self._changed.wait_for(choices)[0])
        try:
            yield member
        finally:
            with self._changed:
                self._free.insert(0, member)
                self._changed.notify_all()

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """As they finish. A job is begun only when a member is free for it, so that the caller can stop at any time."""
        if len(self.members) == 1:
            yield from map(work, jobs)
            return
        running: set[Future[Result]] = set()
        for job in jobs:
            running.add(self._threads.submit(work, job))
            done, running = wait(running, None if len(running) == len(self.members) else 0, FIRST_COMPLETED)
            yield from (each.result() for each in done)
        yield from (each.result() for each in as_completed(running))

    def finish(self) -> None:
        """Waits for the jobs under way."""
        self._threads.shutdown(cancel_futures=True)
