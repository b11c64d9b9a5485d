"""Opens a trainer's job that is pasted or loaded, at its own batch and under its own trainer."""

from pathlib import Path

from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.plan import Plan
from hp_explore.scaled_down.resize import trace_at_size
from hp_explore.views.html.markup import Child, do, note, tag
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.plan_edits import with_rules_of
from hp_explore.widgets.registry import action
from hp_explore.widgets.session import Session, is_model


def paste_form(session: Session) -> Child:
    text = tag("textarea", name="text", rows=4, spellcheck="false", aria_label="A trainer's job")
    devices = tag(
        "input",
        name="devices",
        value="",
        inputmode="numeric",
        aria_label="Devices of the job",
        placeholder="Devices, if it does not say",
    )
    return is_model(session) and tag(
        "form",
        note("Or paste a job of Megatron-LM, torchtitan, accelerate or DeepSpeed:"),
        text,
        tag("div", devices, tag("button", "Open the job", type="submit"), cls="hpx-row"),
        data_do=do("paste_job"),
        cls="hpx-stack",
    )


@action
def paste_job(session: Session, text: str, devices: str = "") -> None:
    count = devices.strip()
    if count and not (count.isdecimal() and len(count) < 10 and int(count)):
        raise PlanError(f"Devices must be an integer above 0, such as 64; got {count!r:.40}.")
    raw = text.encode(errors="replace")
    if not opens_job(session, raw, "The pasted job", devices=int(count) if count else None):
        raise PlanError(
            "This is no launch script, torchtitan TOML, accelerate YAML or DeepSpeed JSON. "
            "A plan of hp-explore's own goes in the Plan tab."
        )


def opens_job(
    session: Session, raw: bytes, name: str, folder: Path = Path(), devices: int | None = None
) -> bool:
    """Open the job, if that is what `raw` holds. It has the mesh's devices unless it says."""
    from hp_explore.importers.trainers import job_in_text, plan_of_job

    if not is_model(session) or (job := job_in_text(raw, name, folder)) is None:
        return False
    program, assumed = session.traced, []
    if not devices and not job.has_devices:
        devices = session.plan.mesh.size
        assumed.append(
            f"It does not say how many devices it has, so it got this mesh's {devices:,}."
        )
    sizes = zip((job.global_batch(devices), job.tokens), input_sizes(program), strict=True)
    batch, tokens = (wanted if traced not in (None, wanted) else None for wanted, traced in sizes)

    def work(progress: Progress) -> tuple[Program, Plan, list[str]]:
        def counted(calls: int) -> None:
            progress(min(calls / max(len(program.calls), 1), 1), "")

        resized = program
        if batch or tokens:
            resized = trace_at_size(program, batch=batch, tokens=tokens, progress=counted)
        return resized, *plan_of_job(resized, job, devices)

    def done(outcome: tuple[Program, Plan, list[str]]) -> None:
        if session.traced is not program:
            raise PlanError("The model changed while the job was read. Open it again.")
        resized, plan, notes = outcome
        plan = with_rules_of(session.plan, plan)
        session.replace(plan, resized, session.now.call, trainer=job.trainer)
        session.message = f"Opened a job of {job.trainer} on {plan.mesh.size:,} devices."
        session.notice += [*assumed, *notes]

    session.jobs.start("job", work, done, label="Reading the job", place="load", follows_plan=False)
    return True
