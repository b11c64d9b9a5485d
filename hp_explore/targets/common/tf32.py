"""Turning TF32 off during a run: it keeps 10 bits, so a right plan would look wrong.

torch has older flags and newer ones for this, and its older getters raise where the two disagree.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hp_explore.graph.op_names import is_users_operator
from hp_explore.graph.process_state import shared_by_threads
from hp_explore.graph.program import Program
from hp_explore.graph.walk import calls_in
from hp_explore.targets.common.gpu import gpus_among

_BACKENDS: Any = torch.backends
_RUN_BY_CUDNN = ("conv", "lstm", "gru", "rnn")


@contextlib.contextmanager
def full_float32(devices: Sequence[torch.device], program: Program | None = None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_full_products())
        # Once set, cuDNN's flags cannot be made to follow `torch.backends.fp32_precision` again.
        if gpus_among(devices) and (program is None or _may_use_cudnn(program)):
            stack.enter_context(_full_cudnn())
        yield


def _may_use_cudnn(program: Program) -> bool:
    names = {call.op.name for call in calls_in(program.root, into_bodies=True)}
    return any(is_users_operator(n) or any(word in n for word in _RUN_BY_CUDNN) for n in names)


@shared_by_threads
def _full_products() -> contextlib.AbstractContextManager[None]:
    mkldnn = _BACKENDS.mkldnn  # Under "medium", the CPU may multiply in bfloat16.
    flags = [_BACKENDS.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    if all(flag.fp32_precision in ("none", "ieee") for flag in flags):
        return contextlib.nullcontext()
    return _set(
        flags, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
    )


@shared_by_threads
def _full_cudnn() -> contextlib.AbstractContextManager[None]:
    cudnn = _BACKENDS.cudnn

    def allow(tf32: bool) -> None:
        # Plain assignment raises once torch's own testing package has been imported.
        cudnn.set_flags(_allow_tf32=tf32, _fp32_precision=None)

    return _set([cudnn.conv, cudnn.rnn], lambda: cudnn.allow_tf32, allow, False)


@contextlib.contextmanager
def _set(
    flags: Sequence[Any], get_older: Callable[[], Any], set_older: Callable[[Any], None], full: Any
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for flag in flags:
            stack.callback(_restore, flag, flag.fp32_precision)
        with contextlib.suppress(RuntimeError):  # The user has set only the newer flags.
            stack.callback(set_older, get_older())
            set_older(full)
        for flag in flags:
            flag.fp32_precision = "ieee"
        yield


def _restore(flag: Any, precision: str) -> None:
    flag.fp32_precision = "none"  # Where it followed its parent, it goes on doing so.
    if flag.fp32_precision != precision:
        flag.fp32_precision = precision
