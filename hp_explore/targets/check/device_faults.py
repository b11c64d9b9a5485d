"""Telling what a device does from what a plan does: a device's failure is never a wrong plan."""

import contextlib
import dataclasses

import torch

from hp_explore.errors import TraceError
from hp_explore.graph.walk import calls_in
from hp_explore.rules.registry import users_rule
from hp_explore.targets.check.case import Case
from hp_explore.targets.check.verdict import Verdict, judge
from hp_explore.targets.common.gpu import UnsupportedCall, gpus_among, is_device_error
from hp_explore.targets.job import Fault, Outcome

_CPU = torch.device("cpu")


def meet_bad_indices_on_the_cpu(case: Case) -> None:
    """On a GPU, one bad index ends all CUDA work of the process. So meet it on the CPU first.

    It would come from the inputs, on which the reference raises, or from a user's wrong rule.
    """
    if not gpus_among(case.job.devices):
        return
    case.reference.answer(())
    calls = calls_in(case.rank_program.program.root, into_bodies=True)
    if any(users_rule(call.op) for call in calls):
        job = dataclasses.replace(case.job, cotangents=None)
        try:
            dataclasses.replace(case, job=job).on(_CPU).run_locally()
        except Fault as fault:
            if "out of range" in str(fault) or "out of bounds" in str(fault):
                raise
        except RuntimeError as error:
            if not is_device_error(error):  # Such as an operator that has only a CUDA kernel.
                raise


def is_right_locally(case: Case) -> bool:
    """Whether no tensor of a pass on the local target is off."""
    try:
        return not judge(case, *case.run_locally(), is_local=True).differs
    except Fault:
        return False


def without_the_device(
    case: Case, outcome: Outcome | None, verdict: Verdict
) -> tuple[Case, Verdict]:
    """The verdict, corrected where the device explains what is off, and the case to look into.

    That is on the CPU if the plan is wrong there too. Without `outcome`, the pass has stopped.
    """
    here, home = case.job.devices[0], case.reference.device
    if not verdict.differs or here == home == _CPU:
        return case, verdict
    other = home if here == _CPU else _CPU
    case.say(f"running again on {other}")
    try:
        if not is_right_locally(elsewhere := case.on(other)):
            return elsewhere if other == _CPU else case, verdict
    except (TraceError, RuntimeError) as error:
        if isinstance(error, TraceError) or is_device_error(error):  # It needs its own device.
            return case, verdict
        raise
    if outcome and (beside := _beside_its_own_device(case, outcome)):
        return case, beside
    if is_right_locally(case):  # Then it is the target that is off.
        return case, verdict
    if outcome is None:
        raise UnsupportedCall(
            f"The plan is right on {other}, but {here} cannot run it. {verdict.mismatch} "
            f"Use device={str(other)!r}."
        )
    if mismatch := verdict.mismatch:
        unchecked = {f"on {here} it {mismatch.why}": [mismatch.what]}
        verdict = Verdict(verdict.max_error, unchecked=unchecked, differs=True)
    verdict.notes.append(
        f"The plan is right on {other}. Kernels differ between devices, as at ties and in signs."
    )
    return case, verdict


def _beside_its_own_device(case: Case, outcome: Outcome) -> Verdict | None:
    """A match with the unsharded calls as the ranks' device makes them, if there is one."""
    here, home = case.job.devices[0], case.reference.device
    with contextlib.suppress(TraceError):
        if here.type != home.type:
            verdict = judge(case.as_recorded(here), outcome, case.job.draws, is_local=False)
            verdict.notes.append(
                f"{here} and {home} give different unsharded answers, as they may at ties or in "
                f"signs. The shards match the one from {here}, and match on {home} too."
            )
            return verdict if verdict.outcome == "matches" else None
    return None
