"""Random programs under random plans, against unsharded torch.

`python -m tests.support.fuzz 0 20000` runs those seeds and prints each failure, made as small as
it will go. A third argument names the target.
"""

import collections
import dataclasses
import functools
import importlib.util
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch

import hp_explore as hp
from hp_explore.capture.patches import plain_control_flow
from hp_explore.graph.pytree import map_named
from hp_explore.inference.steps import Compute, Reshard, all_steps
from hp_explore.sharded import rank_program_of
from tests.support.random_layouts import random_mesh
from tests.support.random_plans import plan_of, random_pins, random_roles
from tests.support.random_programs import random_source
from tests.support.shards import assert_holds, seen_and_listed

_MOST_TRIES = 400
_SECONDS_FOR_WORKERS = 60
_FOLDER = tempfile.TemporaryDirectory(prefix="hp-explore-fuzz-")


@dataclasses.dataclass(frozen=True)
class Case:
    source: str
    mesh: hp.Mesh
    pins: tuple = ()

    def __str__(self):
        return f"{self.source}\n# {self.mesh}\n" + "".join(f"# {pin}\n" for pin in self.pins)


def build(source):
    """The model and its inputs. It comes from a file, so that its source can be rewritten."""
    name = f"fuzz_{os.getpid()}_{abs(hash(source))}"
    if name not in sys.modules:
        path = Path(_FOLDER.name, f"{name}.py")
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    torch.default_generator.manual_seed(0)
    return sys.modules[name].Model(), sys.modules[name].inputs()


@functools.lru_cache(maxsize=1)
def traced(source):
    return hp.trace(*build(source))


@functools.lru_cache(maxsize=1)
def unsharded(source):
    """Plain torch's outputs. It raises if torch cannot run or differentiate the program."""
    model, inputs = build(source)
    outputs = []
    with plain_control_flow():
        map_named(model(*inputs), "", lambda path, tensor: outputs.append(tensor))
    if wanted := [output.sum() for output in outputs if output.requires_grad]:
        sum(wanted).backward()
    if not all(output.abs().max() < 1e6 for output in outputs):
        raise OverflowError
    return [output.detach() for output in outputs]


def random_case(seed, most_devices=12):
    rng = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    while True:
        source = random_source(rng)
        try:
            unsharded(source)
        except (RuntimeError, OverflowError):  # Such as a write to what backward needs.
            continue
        mesh = random_mesh(rng, most_devices)
        try:
            program = traced(source)
        except Exception:  # `check` meets it again, and judges it.
            return Case(source, mesh)
        pins = random_roles(rng, mesh) if rng.random() < 0.1 else random_pins(rng, program, mesh)
        return Case(source, mesh, tuple(pins))


def check(case, target="local"):
    """Raises if the case goes wrong. Else says how it ended: "right", or why it proves nothing."""
    want = unsharded(case.source)
    try:
        program = traced(case.source)
        sharded = hp.infer(program, plan_of(program, case.mesh, case.pins))
    except (hp.TraceError, hp.PlanError, hp.LayoutError) as error:
        reason = re.sub(r"[^ ]*[0-9][^ ]*", "N", str(error))
        return f"refused with a {type(error).__name__}: {reason:.70}"
    for step in all_steps(rank_program_of(sharded).steps):
        if isinstance(step, Compute | Reshard):
            assert (step.why if isinstance(step, Compute) else step.cause.why).endswith(".")
    options = {} if target == "local" else {"timeout": _SECONDS_FOR_WORKERS, "bucket_bytes": 0}
    run = sharded.run(target=target, backward=True, device="cpu", **options)
    if run.outcome == "not checked" and "a threshold" in run.summary:
        return "ill-conditioned"
    assert run.ok, repr(run)
    if not re.search("dropout|randn_like", case.source):
        for index, (layout, whole) in enumerate(zip(sharded.outputs, want, strict=True)):
            assert_holds(run.fetch(index), layout, whole)
    # A branch's collectives may never run, and stages that share a weight each reduce its gradient.
    shared = any(source.stages[1:] for source in rank_program_of(sharded).sources.values())
    if not re.search("cond|while_loop", case.source) and (target == "local" or not shared):
        seen, listed = seen_and_listed(sharded, run)
        assert seen == listed, f"collectives differ: seen {seen}, listed {listed}"
    return "right"


def failure(case, target):
    """What goes wrong, in words that do not change as the case shrinks; or None."""
    try:
        check(case, target)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    return None


def smaller(case):
    for index in range(len(case.pins)):
        yield dataclasses.replace(case, pins=case.pins[:index] + case.pins[index + 1 :])
    lines = case.source.splitlines(keepends=True)
    for index, line in reversed(list(enumerate(lines))):
        changes = []
        if line.startswith("        return"):
            names = line.removeprefix("        return").replace(",", " ").split()
            earlier = re.findall(r"\bv\d+", lines[index - 1])
            others = names if len(names) > 1 else [name for name in earlier if name not in names]
            changes = [f"        return {name}\n" for name in others]
        elif line.startswith("        ") and "super()" not in line:
            head, _, rest = line.partition(" = ")
            read = re.findall(r"\b[vx]\d+", rest) if "(" in rest or " " in rest else []
            changes = ["", *(f"{head} = {name}\n" for name in read[:2])]
        for change in changes:
            source = "".join([*lines[:index], change, *lines[index + 1 :]])
            yield dataclasses.replace(case, source=source)
    for block in re.findall(r"class Block.*?\n\n\n", case.source, re.DOTALL):
        yield dataclasses.replace(case, source=case.source.replace(block, ""))


def shrink(case, target):
    wrong, tried = failure(case, target), {str(case)}
    waiting = list(smaller(case))
    while waiting and len(tried) < _MOST_TRIES:
        if str(other := waiting.pop(0)) not in tried:
            tried.add(str(other))
            if failure(other, target) == wrong:
                case, waiting = other, list(smaller(other))
    return case


def main(first, last, target="local"):
    warnings.simplefilter("ignore")
    os.environ["HP_EXPLORE_VERIFY"] = "1"
    counts = collections.Counter()
    for seed in range(int(first), int(last)):
        case = random_case(seed, 12 if target == "local" else 4)
        try:
            counts[check(case, target)] += 1
        except Exception:
            counts["WRONG"] += 1
            case = shrink(case, target)
            print(f"=== seed {seed}\n{case}")
            try:
                check(case, target)
            except Exception:
                print(traceback.format_exc(limit=-3), flush=True)
        for name in [name for name in sys.modules if name.startswith("fuzz_")]:
            del sys.modules[name]
        if seed % 1000 == 999:
            print(f"Up to seed {seed}: {counts['WRONG']} wrong.", flush=True)
    for ending, count in counts.most_common():
        print(f"{count:6} {ending}")
    return bool(counts["WRONG"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
