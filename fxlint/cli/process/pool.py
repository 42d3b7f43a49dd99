"""Hands tasks to workers, a few at a time, and gives back their results in the order of the tasks."""

from __future__ import annotations

import gc
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any, TypeVar

from fxlint.cli.process.child import Done, Task, can_fork, preload
from fxlint.cli.process.libraries import Libraries
from fxlint.cli.process.progress import Progress
from fxlint.cli.process.reaper import Reaper
from fxlint.cli.process.supervision import Death, interrupts_deferred
from fxlint.cli.process.worker import Worker

_Result = TypeVar("_Result")

_TICK = 0.05
_MOST_JOBS_BY_DEFAULT = 8  # Each holds a model in memory.
ENOUGH_TO_SHARE = 3  # With fewer tasks in a file, importing its libraries once more saves nothing.


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_JOBS_BY_DEFAULT)


class Pool:
    """No process outlives the `with` block. Make the pool before anything imports torch, or it cannot fork.

    What a task finds already imported depends only on the list of tasks, and never on their timing:
    a file's first task is its scout, and the others start with the libraries that the scout needed.
    """

    def __init__(self, jobs: int | None = None) -> None:
        self._jobs = jobs or default_jobs()
        self._workers: list[Worker] = []
        self._libraries: dict[Hashable, Libraries | None] = {}
        self._reaper: Reaper | None = None
        self._method = "fork" if can_fork() else "spawn"
        self._progress = Progress()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        with interrupts_deferred():
            self._progress.clear()
            for worker in list(self._workers):
                self._dismiss(worker)
            if self._reaper:
                self._reaper.close()
                gc.unfreeze()

    def run(self, tasks: Sequence[Task[_Result]], *, as_scouts: bool = False) -> Iterator[_Result | Death]:
        """Each task's result, or why it has none. `as_scouts` says that more tasks of these files follow."""
        queue = _Queue(tasks, self._scouts(tasks, as_scouts))
        for index in range(len(tasks)):
            while index not in queue.outcomes:
                self._progress.show(len(queue.outcomes), len(tasks), queue.labels())
                self._start_tasks(queue)
                wait([worker.connection for worker in queue.running], _TICK)
                for worker in list(queue.running):
                    self._attend_to(worker, queue)
            self._progress.clear()
            yield queue.outcomes[index]

    def share(self, source: Hashable, work: Callable[[], None]) -> None:
        """Have `work` done once in each process that forks for the tasks of a scouted source."""
        if libraries := self._libraries.get(source):
            self._libraries[source] = replace(libraries, then=work)

    def _scouts(self, tasks: Sequence[Task[Any]], as_scouts: bool) -> dict[Hashable, int]:
        counts = Counter(task.source for task in tasks)
        scouts: dict[Hashable, int] = {}
        for index, task in enumerate(tasks):
            is_worth_it = as_scouts or counts[task.source] >= ENOUGH_TO_SHARE
            if self._method == "fork" and is_worth_it and task.source not in self._libraries:
                scouts.setdefault(task.source, index)
        return scouts

    def _start_tasks(self, queue: _Queue) -> None:
        for index in list(queue.waiting):
            task = queue.tasks[index]
            if len(queue.running) >= self._jobs:
                return
            is_scout = queue.scouts.get(task.source) == index
            awaits_scout = task.source in queue.scouts and not is_scout and task.source not in self._libraries
            needs_room = not queue.alone.isdisjoint([index, *queue.running.values()]) and queue.running
            if not awaits_scout and not needs_room:
                libraries = None if is_scout else self._libraries.get(task.source)
                worker = self._worker_for(task.source, libraries, is_one_of_many=len(queue.tasks) > 1)
                worker.assign(task, is_scout=is_scout)
                queue.start(index, worker)
                self._attend_to(worker, queue)

    def _worker_for(self, source: Hashable, libraries: Libraries | None, *, is_one_of_many: bool) -> Worker:
        idle = [worker for worker in self._workers if worker.task is None]
        if libraries and (worker := next((each for each in idle if each.source == source), None)):
            return worker
        if idle and len(self._workers) >= self._jobs:
            self._dismiss(idle[0])
        if self._reaper is None:
            self._reaper = Reaper()
            if self._method == "fork":
                preload()
        with interrupts_deferred():
            worker = Worker(
                self._method,
                self._reaper,
                source,
                libraries,
                is_one_of_many=is_one_of_many,
                others=self._workers,
            )
            self._workers.append(worker)
        return worker

    def _attend_to(self, worker: Worker, queue: _Queue) -> None:
        outcome = worker.poll()
        index = queue.running[worker]
        if queue.scouts.get(worker.source) == index and (worker.learnt or outcome):
            self._libraries.setdefault(worker.source, worker.learnt)
        if outcome is None:
            return
        del queue.running[worker]
        if worker.is_spent:
            self._dismiss(worker)
        if isinstance(outcome, Done):
            if worker.is_warm and worker.is_spent:  # They start threads, so each task would import them all.
                self._libraries[worker.source] = None
            queue.outcomes[index] = outcome.result
        elif worker.is_warm and not worker.has_started:
            self._libraries[worker.source] = None  # They do not import without the user's code.
            queue.waiting.insert(0, index)
        elif worker.was_killed and index in queue.crowded and index not in queue.alone:
            queue.alone.add(index)  # The memory that it lacked may have been another target's.
            queue.waiting.append(index)
        else:
            queue.outcomes[index] = outcome

    def _dismiss(self, worker: Worker) -> None:
        with interrupts_deferred():
            self._workers.remove(worker)
            worker.close()


class _Queue:
    """Where each task of one `run` stands, by its index."""

    def __init__(self, tasks: Sequence[Task[Any]], scouts: dict[Hashable, int]) -> None:
        self.tasks, self.scouts = tasks, scouts
        self.waiting = list(range(len(tasks)))
        self.running: dict[Worker, int] = {}
        self.outcomes: dict[int, Any] = {}
        self.crowded: set[int] = set()
        """The tasks that have run beside another."""
        self.alone: set[int] = set()
        """The tasks that must run with no other."""

    def start(self, index: int, worker: Worker) -> None:
        self.waiting.remove(index)
        self.running[worker] = index
        if len(self.running) > 1:
            self.crowded.update(self.running.values())

    def labels(self) -> list[str]:
        return [self.tasks[index].label for index in sorted(self.running.values()) or self.waiting[:1]]
