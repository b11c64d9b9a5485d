"""Worker processes that stay warm between runs, and the errors for those that fail."""

import atexit
import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from shutil import rmtree
from typing import Any

import torch

from hp_explore.display import listed
from hp_explore.errors import RunError

_POLL_SECONDS = 0.1
_SECONDS_TO_START = 300
_LOG_CHARACTERS = 8000
_OUR_LINES = re.compile(
    r'Extension modules: |  File ".*(hp_explore/targets/|multiprocessing/|nn/modules/module.py)'
)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_RAS_ENABLE": "0",  # It would listen on a port of its own.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # The other check makes CUDA unusable after a fork.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # macOS may else abort a forked worker.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Its helper processes would outlive a killed worker.
}
_START = (
    "import sys; from hp_explore.targets.distributed.forkserver import serve; "
    "serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])"
)

Waiting = Callable[[str], None]


class WorkerRaised(RunError):
    """The worker is alive, but the code that it ran raised."""


class BadFork(RunError):
    """An import has started CUDA in the fork server, so no worker of it can use a GPU."""


class Pool:
    """The workers. One run at a time holds them, and a failure or an interrupt ends them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._pipes: list[Connection] = []
        self._versions: dict[str, float] = {}
        self._libraries: set[str] = set()
        self._asking = False
        self._imports_first = True  # Whether the server imports libraries for all workers.
        self.pids: list[int] = []
        atexit.register(self.close)

    @contextlib.contextmanager
    def reserved(
        self, count: int, libraries: set[str], versions: Mapping[str, float], waiting: Waiting
    ) -> Iterator[Path]:
        """Hold `count` workers with `libraries` imported, and yield a folder for this run.

        `versions` are those of the user's files: a worker may have imported an older one.
        """
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            waiting("waiting for another run")
        try:
            self._prepare(count, libraries, versions, waiting)
            with tempfile.TemporaryDirectory(
                dir=self._folder, ignore_cleanup_errors=True
            ) as folder:
                yield Path(folder)
        except BadFork:
            self._imports_first = False
            self.close()
            raise
        except BaseException:
            self._stop_workers()
            raise
        finally:
            self._lock.release()

    def _prepare(
        self, count: int, libraries: set[str], versions: Mapping[str, float], waiting: Waiting
    ) -> None:
        if self._server is None or self._server.poll() is not None:
            self._start_server()
        libraries = libraries if self._imports_first else set()
        edited = any(self._versions.get(name, now) != now for name, now in versions.items())
        # An idle worker says nothing, so a pipe that can be read is that of a dead one.
        if edited or not libraries <= self._libraries or wait(self._pipes, 0):
            self._stop_workers()
            self._ask(("import", sorted(libraries - self._libraries)), waiting)
            self._libraries |= libraries
        self._versions |= versions
        while len(self._pipes) < count:
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                self.pids.append(self._ask(("fork", self._log(len(self._pipes))), waiting, theirs))
            self._pipes.append(ours)

    def _start_server(self) -> None:
        self.close()
        if not hasattr(os, "fork"):
            raise RunError("Workers need Linux or macOS. Use target='local', or start torchrun.")
        self._folder = Path(tempfile.mkdtemp(prefix="hp-explore-"))
        self._control, theirs = multiprocessing.Pipe()
        arguments = map(str, (theirs.fileno(), os.getpid(), self._folder))
        with theirs, self._log("server").open("w") as log:
            self._server = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # A notebook's interrupt goes to its whole process group.
            )

    def _ask(
        self, request: tuple[str, Any], waiting: Waiting, pipe: Connection | None = None
    ) -> Any:
        assert self._server is not None
        self._asking = True
        deadline = time.monotonic() + _SECONDS_TO_START
        try:
            self._control.send(request)
            if pipe is not None:
                send_handle(self._control, pipe.fileno(), self._server.pid)
            while not self._control.poll(_POLL_SECONDS):
                waiting("starting workers")
                if time.monotonic() > deadline:
                    raise EOFError
            answer = self._control.recv()
        except (EOFError, ConnectionError):
            raise RunError(f"The workers did not start.\n{self._read_log('server')}") from None
        self._asking = False
        return answer

    def _stop_workers(self) -> list[int | None]:
        """Stop the workers, and return their exit codes."""
        codes: list[int | None] = []
        if self._server is not None and self._pipes and not self._asking:
            with contextlib.suppress(RunError):
                codes = self._ask(("stop", None), lambda text: None)
        if self._asking:  # An answer is still on its way, and would be taken for the next one.
            self.close()
        self._forget_workers()
        return codes

    def _forget_workers(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        self._pipes, self.pids, self._versions = [], [], {}

    def close(self) -> None:
        """End the workers and the server. The next run starts new ones."""
        if self._server is not None:
            if self._server.returncode is None:  # Until it is waited for, its group is ours.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._server.pid, signal.SIGKILL)
                self._server.wait()
            self._control.close()
            rmtree(self._folder, ignore_errors=True)
        self._server, self._libraries, self._asking = None, set(), False
        self._forget_workers()

    def run(
        self, requests: Sequence[Any], ranks: Sequence[int], timeout: float, waiting: Waiting
    ) -> None:
        """Send each worker its request, and wait for all. `ranks` name them in errors."""
        busy = dict(zip(self._pipes, range(len(requests)), strict=False))
        for pipe, request in zip(busy, requests, strict=True):
            with contextlib.suppress(ConnectionError):  # Reading from it tells of its death.
                pipe.send(request)
        deadline = time.monotonic() + timeout
        while busy:
            waiting(f"running on {len(requests)} workers")
            if time.monotonic() > deadline:
                raise RunError(self._hang(list(busy.values()), ranks, timeout))
            if failures := _answers(busy):
                # A death makes its peers raise too, and their errors may arrive first.
                time.sleep(_POLL_SECONDS)
                raise self._failure(failures + _answers(busy), ranks)

    def _failure(self, failures: list[tuple[int, str, str]], ranks: Sequence[int]) -> Exception:
        place, what, text = min(failures, key=lambda failure: failure[1] != "died")
        if what == "out of memory":
            return torch.OutOfMemoryError(f"rank {ranks[place]}: {text}")
        if "Cannot re-initialize CUDA in forked subprocess" in text:
            return BadFork(f"Rank {ranks[place]} cannot start CUDA.\n{text}")
        if what == "raised":
            return WorkerRaised(f"Rank {ranks[place]} raised an error.\n{text}")
        log = self._read_log(place)
        code = dict(enumerate(self._stop_workers())).get(place)
        how = "" if code is None else f" with exit code {code}"
        if code is not None and code < 0:
            how = f" of {signal.Signals(-code).name}"
            how += ", as when the system is out of memory" if code == -signal.SIGKILL else ""
        return RunError(f"Rank {ranks[place]} died{how}. The next run starts new workers.\n{log}")

    def _hang(self, places: list[int], ranks: Sequence[int], timeout: float) -> str:
        for place in places:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[place], signal.SIGUSR1)
        time.sleep(5 * _POLL_SECONDS)
        stacks = {place: self._read_log(place) for place in places}
        # Those inside a collective only wait for the others. NCCL's calls return at once, so
        # there a waiting rank may stand anywhere, and all are named.
        late = [place for place in places if "distributed_c10d.py" not in stacks[place]] or places
        alike: dict[str, list[int]] = {}
        for place in late:
            alike.setdefault(stacks[place], []).append(ranks[place])
        where = "".join(f"\n{_named(group)}:\n{stack}" for stack, group in alike.items())
        return (
            f"{_named([ranks[place] for place in late])} did not finish within {timeout:g} s, so "
            f"the workers were stopped. If the run is only slow, raise timeout.{where}"
        )

    def _log(self, name: int | str) -> Path:
        return self._folder / f"{name}.log"

    def _read_log(self, name: int | str) -> str:
        with contextlib.suppress(FileNotFoundError):
            lines = self._log(name).read_text(errors="replace").splitlines()
            # A stack is printed from its innermost frame, which our own must not crowd out.
            kept = [line for line in lines if name == "server" or not _OUR_LINES.match(line)]
            return "\n".join(kept)[-_LOG_CHARACTERS:].strip()
        return ""


def _named(ranks: Sequence[int]) -> str:
    return f"Rank{'s' * (len(ranks) > 1)} {listed(ranks)}"


def _answers(busy: dict[Any, int]) -> list[tuple[int, str, str]]:
    """Take the workers that have answered off `busy`. Returns those that failed, and how."""
    failures = []
    ready: list[Any] = wait(list(busy), _POLL_SECONDS)
    for pipe in ready:
        try:
            what, text = pipe.recv()
        except (EOFError, ConnectionError):
            what, text = "died", ""
        place = busy.pop(pipe)
        if what != "done":
            failures.append((place, what, text))
    return failures


POOL = Pool()
