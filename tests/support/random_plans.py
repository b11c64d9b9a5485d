"""Random plans for a program, as a list of pins that can be shortened one at a time."""

from hp_explore import Plan, preset
from hp_explore.graph.walk import calls_in, regions_in
from hp_explore.layout import REDUCTIONS
from hp_explore.plan.patterns import escape
from tests.support.random_layouts import random_layout

ROLES = ("data", "tensor", "pipeline")


def random_pins(rng, program, mesh):
    """Each is (section, key, ..., value)."""
    modules = [region for region in regions_in(program.root) if region.name]
    pins, pipeline = [], None
    names = list(dict.fromkeys(region.name for region in modules))
    staged = [axis for axis, size in mesh.shape.items() if 1 < size <= len(names) + 1]
    if staged and rng.random() < 0.3:
        pipeline = rng.choice(staged)
        starts = sorted(rng.sample(names, mesh.shape[pipeline] - 1), key=names.index)
        pins.append(("pipeline", {"axis": pipeline, "starts": starts}))

    def pin(chance, value, *path, may_pend=True):
        if rng.random() >= chance:
            return
        reductions = ("sum",) * 6 + REDUCTIONS if value.type.dtype.is_floating_point else ()
        pends = may_pend and rng.random() < 0.6
        layout = random_layout(rng, mesh, value.type.shape, reductions * pends, pipeline)
        pins.append((*path, str(layout)))

    for name, value in program.inputs.items():
        pin(0.8, value, "inputs", name)
    for name, value in program.outputs.items():
        pin(0.4, value, "outputs", name)
    for name, value in (program.params | program.buffers).items():
        pin(0.55, value, "params", name, may_pend=rng.random() < 0.1)
        pin(0.15, value, "params_used", name)
        if value.type.requires_grad:
            pin(0.1, value, "grads", name, may_pend=False)
            pin(0.05, value, "optimizer", name, may_pend=False)
    for region in {region.name: region for region in modules}.values():
        for name, value in region.inputs.items():
            pin(0.15, value, "module_inputs", region.name, name)
        for name, value in region.outputs.items():
            pin(0.15, value, "module_outputs", region.name, name)
    for call in calls_in(program.root, into_bodies=True):
        for value in call.results:
            pin(0.06, value, "values", escape(value.name))
    return pins


def random_roles(rng, mesh):
    """In place of pins: the arguments of a preset."""
    roles = dict(zip(rng.sample(ROLES, len(ROLES)), mesh.shape, strict=False))
    roles |= {"zero": rng.randrange(4)} if "data" in roles else {}
    roles |= {"sequence": rng.random() < 0.3} if "tensor" in roles else {}
    return [("preset", role, given) for role, given in roles.items()]


def plan_of(program, mesh, pins):
    sections = {}
    for *path, last, value in pins:
        inner = sections
        for key in path:
            inner = inner.setdefault(key, {})
        inner[last] = value
    return (
        preset(program, mesh, **sections["preset"])
        if "preset" in sections
        else Plan(mesh, **sections)
    )
