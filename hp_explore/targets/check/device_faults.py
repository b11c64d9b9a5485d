"""Telling a device's faults from a plan's: a device's failure is never a wrong plan."""

import contextlib
import dataclasses

import torch

from hp_explore.errors import TraceError
from hp_explore.graph.walk import calls_in
from hp_explore.rules.registry import users_rule
from hp_explore.targets.check.setup import RunSetup
from hp_explore.targets.check.verdict import Verdict, judge
from hp_explore.targets.common.gpu import UnsupportedCall, gpus_among, is_device_error
from hp_explore.targets.job import Fault, Outcome

_CPU = torch.device("cpu")


def check_indices_on_the_cpu(setup: RunSetup) -> None:
    """Find an index out of range on the CPU first: on a GPU it ends all CUDA work of the process.

    It would come from the inputs, on which the reference raises, or from a user's wrong rule.
    """
    if not gpus_among(setup.job.devices):
        return
    setup.reference.answer(())
    calls = calls_in(setup.rank_program.program.root, into_bodies=True)
    if any(users_rule(call.op) for call in calls):
        job = dataclasses.replace(setup.job, cotangents=None)
        try:
            dataclasses.replace(setup, job=job).on(_CPU).run_locally()
        except Fault as fault:
            if "out of range" in str(fault) or "out of bounds" in str(fault):
                raise
        except RuntimeError as error:
            if not is_device_error(error):  # Such as an operator that has only a CUDA kernel.
                raise


def is_right_locally(setup: RunSetup) -> bool:
    """Whether a pass on the local target gives no tensor that differs."""
    try:
        return not judge(setup, *setup.run_locally(), is_local=True).differs
    except Fault:
        return False


def rule_out_the_device(
    setup: RunSetup, outcome: Outcome | None, verdict: Verdict
) -> tuple[RunSetup, Verdict]:
    """The setup to search for the fault, and the verdict, corrected if the device explains it.

    That setup is on the CPU if the plan is wrong there too. `outcome` is None if the pass stopped.
    """
    here, theirs = setup.job.devices[0], setup.reference.device
    if not verdict.differs or here == theirs == _CPU:
        return setup, verdict
    other = theirs if here == _CPU else _CPU
    setup.report(f"running again on {other}")
    try:
        if not is_right_locally(elsewhere := setup.on(other)):
            return elsewhere if other == _CPU else setup, verdict
    except (TraceError, RuntimeError) as error:
        if isinstance(error, TraceError) or is_device_error(error):  # It needs its own device.
            return setup, verdict
        raise
    if outcome and (matching := _against_the_same_device(setup, outcome)):
        return setup, matching
    if is_right_locally(setup):  # Then it is the target that is off.
        return setup, verdict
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
    return setup, verdict


def _against_the_same_device(setup: RunSetup, outcome: Outcome) -> Verdict | None:
    """The verdict against the unsharded calls on the ranks' own device, if that is a match."""
    here, theirs = setup.job.devices[0], setup.reference.device
    with contextlib.suppress(TraceError):
        if here.type != theirs.type:
            verdict = judge(setup.as_recorded(here), outcome, setup.job.draws, is_local=False)
            verdict.notes.append(
                f"{here} and {theirs} give different unsharded answers, as they may at ties or in "
                f"signs. The shards match the one from {here}, and match on {theirs} too."
            )
            return verdict if verdict.outcome == "matches" else None
    return None
