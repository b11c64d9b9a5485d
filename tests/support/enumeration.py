"""Every plan of a small program, to hold the search against."""

import itertools

import hp_explore as hp


def plain_layouts(mesh, shape):
    """Each axis on one dimension or on none, in every order."""
    found = set()
    for order in itertools.permutations(mesh.shape):
        for dims in itertools.product([None, *range(len(shape))], repeat=len(order)):
            on = [
                [a for a, at in zip(order, dims, strict=True) if at == d] for d in range(len(shape))
            ]
            found.add(f"[{', '.join('*'.join(axes) or '_' for axes in on)}]")
    return sorted(found)


def every_plan(program, mesh, inner=True):
    """All layouts of the inputs, parameters and outputs; with `inner`, of the other values too."""
    sections = {"inputs": program.inputs, "params": program.params, "outputs": program.outputs}
    places = [
        (section, name, plain_layouts(mesh, value.type.shape))
        for section, values in sections.items()
        for name, value in values.items()
    ]
    for value in (value for call in program.calls for value in call.results) if inner else ():
        if value not in program.outputs.values():
            places.append(("values", value.name, [None, *plain_layouts(mesh, value.type.shape)]))
    for layouts in itertools.product(*(choices for _, _, choices in places)):
        pins = {"inputs": {}, "params": {}, "outputs": {}, "values": {}}
        for (section, name, _), layout in zip(places, layouts, strict=True):
            if layout:
                pins[section][name] = layout
        yield hp.Plan(mesh, **pins)


def every_cost(program, mesh, inner=True, **options):
    """(seconds, bytes, plan) for each plan."""
    plans = list(every_plan(program, mesh, inner))
    costs = (hp.infer(program, plan).cost(**options) for plan in plans)
    return [(c.seconds, c.total_memory, plan) for c, plan in zip(costs, plans, strict=True)]
