"""The fork server: a process that imports torch once, and forks workers for its owner.

multiprocessing's own fork server would run the user's script again in every worker.
"""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from pathlib import Path
from shutil import rmtree

import torch

from hp_explore.targets.distributed.worker import do_work

_SECONDS_BETWEEN_CHECKS = 0.5


def serve(descriptor: int, owner: int, folder: str) -> None:
    """Serve the owner until it is gone, for whatever reason, and then end every worker."""
    control = Connection(descriptor)
    workers: list[BaseProcess] = []
    try:
        while os.getppid() == owner:
            if not control.poll(_SECONDS_BETWEEN_CHECKS):
                continue
            request, detail = control.recv()
            if request == "import":
                _preload(detail)
                control.send(None)
            elif request == "fork":
                pipe = Connection(recv_handle(control))
                context = multiprocessing.get_context("fork")
                workers.append(context.Process(target=_work, args=(pipe, control, detail)))
                workers[-1].start()
                pipe.close()
                control.send(workers[-1].pid)
            else:
                control.send(_stop(workers))
    except (EOFError, OSError):
        pass  # The owner has ended.
    finally:
        _stop(workers)
        rmtree(folder, ignore_errors=True)


def _preload(modules: list[str]) -> None:
    for name in modules:
        with contextlib.suppress(Exception):  # A worker that needs it will say what is wrong.
            importlib.import_module(name)


def _stop(workers: list[BaseProcess]) -> list[int | None]:
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()
    codes = [worker.exitcode for worker in workers]
    workers.clear()
    return codes


def _work(pipe: Connection, control: Connection, log_path: Path) -> None:
    control.close()
    gc.freeze()  # Collecting what was imported would copy its pages, and take long.
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    while True:
        work = pipe.recv()
        os.ftruncate(log, 0)
        try:
            do_work(work)
            pipe.send(("done", ""))
        except torch.OutOfMemoryError as error:
            pipe.send(("out of memory", str(error)))
        except Exception:
            pipe.send(("raised", traceback.format_exc()))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    os._exit(1)
