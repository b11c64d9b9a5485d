"""Background jobs. They report progress, can be cancelled, and never deliver a stale result."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hp_explore.errors import RunError
from hp_explore.widgets import kernel

Progress = Callable[..., None]

_SECONDS_BETWEEN_REPORTS = 0.15
_DEBOUNCE_SECONDS = 0.06


class Cancelled(BaseException):
    """Raised inside a job by its `progress`. No `except Exception` on the way may swallow it."""


class Stopped(Exception):
    """Raised in a pane whose job, named by the argument, the user has cancelled."""


@dataclass(eq=False)
class BackgroundJob:
    name: str
    label: str  # Without one, the job shows no progress.
    follows_plan: bool
    automatic: bool
    fraction: float | None = None
    text: str = ""
    cancelled: threading.Event = field(default_factory=threading.Event)
    due: threading.Event = field(default_factory=threading.Event)  # Ends its delay early.
    thread: threading.Thread | None = None


@contextlib.contextmanager
def _holding_torch(job: BackgroundJob, progress: Progress) -> Iterator[None]:
    while kernel.cell_is_running() or not kernel.TORCH.acquire(timeout=0.05):
        progress(None, "waiting for the kernel")
        job.cancelled.wait(0.02)
    try:
        progress()
        yield
    finally:
        kernel.TORCH.release()


class Jobs:
    """A session's jobs, at most one of each name. Callbacks run under the session's `lock`."""

    def __init__(
        self,
        lock: contextlib.AbstractContextManager[Any],
        progressed: Callable[[], None],
        finished: Callable[[], None],
        complain: Callable[[Exception, str], None],
    ) -> None:
        self._lock, self._complain = lock, complain
        self._progressed, self._finished = progressed, finished
        self.running: dict[str, BackgroundJob] = {}

    def start(
        self,
        name: str,
        work: Callable[[Progress], Any],
        done: Callable[[Any], None],
        *,
        label: str = "",
        place: str = "",
        failed: Callable[[Exception], None] | None = None,
        follows_plan: bool = True,
        exclusive: bool = True,
        automatic: bool = False,
    ) -> None:
        """Call `work(progress)` in a thread, then `done(result)` unless it was cancelled.

        `progress(fraction, text)` raises once the job is cancelled: by the user, by a newer job
        of its name or, with `follows_plan`, by an edit. `exclusive` jobs wait for each other and
        for the running cell: tracing and running change state that all threads share. An
        `automatic` job, which no click asked for, starts a moment after the paint, so that a quick
        second click cancels it. An error goes to `failed`, or else is shown at `place`.
        """
        job = BackgroundJob(name, label, follows_plan, automatic)
        progress = self._reporter(job)

        def settle(callback: Callable[[Any], None], outcome: object) -> None:
            with self._lock:
                if job.cancelled.is_set():
                    return
                del self.running[name]
                try:
                    callback(outcome)
                except Exception as error:
                    complain(error)
                self._finished()

        def complain(error: Exception) -> None:
            self._complain(error, place)

        def run() -> None:
            with self._lock:  # Waits for the paint under way, with which it would share the GIL.
                pass
            if automatic:
                job.due.wait(_DEBOUNCE_SECONDS)
            if job.cancelled.is_set():
                return
            try:
                with _holding_torch(job, progress) if exclusive else contextlib.nullcontext():
                    result = work(progress)
            except Cancelled:
                return
            except (KeyboardInterrupt, SystemExit):
                settle(failed or complain, RunError("The work was interrupted."))
            except Exception as error:
                settle(failed or complain, error)
            else:
                settle(done, result)

        with self._lock:
            self.cancel(name)
            self.running[name] = job
            job.thread = threading.Thread(target=run, name=f"hp_explore {name}", daemon=True)
            job.thread.start()

    def _reporter(self, job: BackgroundJob) -> Progress:
        reported = time.monotonic()

        def progress(fraction: float | None = None, text: str = "") -> None:
            nonlocal reported
            if job.cancelled.is_set():
                raise Cancelled
            job.fraction, job.text = fraction, text
            if job.label and time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                self._progressed()
                reported = time.monotonic()

        return progress

    def cancel(self, name: str) -> BackgroundJob | None:
        with self._lock:
            if job := self.running.pop(name, None):
                job.cancelled.set()
                job.due.set()
            return job

    def cancel_all(self, *, stale_only: bool = False) -> list[BackgroundJob]:
        """Cancel every job, or only those that follow the plan, and return them."""
        with self._lock:
            jobs = [job for job in self.running.values() if job.follows_plan or not stale_only]
            for job in jobs:
                self.cancel(job.name)
            return jobs

    def wait(self) -> None:
        """Block until no job is left, skipping their delays. The caller must not hold the lock."""
        while True:
            with self._lock:
                threads = [job.thread for job in self.running.values() if job.thread]
                for job in self.running.values():
                    job.due.set()
            if not threads:
                return
            threads[0].join()
