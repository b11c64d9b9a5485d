"""Tiny models of other libraries through trace, the data and tensor presets, and a run.

    python benchmarks/sweep_models.py [--again VERDICT ...] [--every N] [GROUP or CLASS ...]

The groups "diffusers" and "timm" need those packages. Each verdict is appended to the results file,
so a sweep that was stopped goes on where it was. It exits with 1 if a class is wrong or crashes, or
if too few of the causal models, or of the others, have an efficient plan.
"""

import argparse
import collections
import functools
import importlib.util
import json
import multiprocessing
import os
import resource
import statistics
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
os.environ.setdefault("OMP_NUM_THREADS", "1")

import transformers  # noqa: E402

from tests.support import causal_lms  # noqa: E402
from tests.support.zoo import diffusion, images, vision_language  # noqa: E402
from tests.support.zoo.verdict import VERDICTS, Verdict, verdict_on  # noqa: E402

# The package that a group needs, its classes and their builder.
GROUPS = {
    "causal": ("transformers", causal_lms.class_names, causal_lms.tiny_causal_lm),
    "vision-language": (
        "transformers",
        vision_language.class_names,
        vision_language.tiny_vision_language,
    ),
    "diffusers": ("diffusers", diffusion.class_names, diffusion.tiny_diffusion),
    "timm": ("timm", images.class_names, images.tiny_classifier),
}
GOAL_OF_CAUSAL, GOAL_OF_OTHERS = 0.95, 0.85
CPU_SECONDS_A_CLASS = 300


def judge_apart(judge: Callable[[], Verdict]) -> Verdict:
    """In a process of its own, so that one class can neither end the sweep nor affect the next."""

    def work(sender: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS_A_CLASS, CPU_SECONDS_A_CLASS))
        sender.send(judge())

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=work, args=(sender,))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return Verdict("crashed", f"the process died, or used its {CPU_SECONDS_A_CLASS} s of CPU")
    finally:
        process.kill()
        process.join()


def sweep(group: str, options: argparse.Namespace) -> list[Verdict]:
    package, class_names, build = GROUPS[group]
    asked = [name for name in class_names() if name in options.names]
    names = class_names()[:: options.every] if group in options.names else asked
    if not names or importlib.util.find_spec(package) is None:
        print(f"{group}: left out, since {package} is not installed\n" * bool(names), end="")
        return []
    lines = map(json.loads, options.results.read_text().splitlines())
    found = {line[2]: Verdict(*line[3:]) for line in lines if line[:2] == [group, options.target]}
    verdict_on(functools.partial(build, names[0]))  # What this imports, each process then has.
    for name in names:
        old = found.get(name)
        is_wasteful = old and old.kind == "works" and not old.is_efficient
        if not old or name in asked or ("wasteful" if is_wasteful else old.kind) in options.again:
            judge = functools.partial(verdict_on, functools.partial(build, name), options.target)
            found[name] = judge_apart(judge)
            with options.results.open("a") as results:
                print(json.dumps([group, options.target, name, *found[name]]), file=results)
        print(f"{name}: {found[name]}", flush=True)
    verdicts = [found[name] for name in names]
    print(f"{group} ({package} {sys.modules[package].__version__}): {summary(verdicts)}\n")
    return [each for each in verdicts if each.kind != "not runnable"]


def summary(verdicts: list[Verdict]) -> str:
    counts = collections.Counter(each.kind for each in verdicts)
    works = [each for each in verdicts if each.kind == "works"]
    text = ", ".join(f"{counts[kind]} {kind}" for kind in VERDICTS)
    text += f"; {sum(each.is_efficient for each in works)} efficient"
    text += f"; {sum(not each.batch_gathers for each in works)} gather nothing over dp"
    if sent := [each.sent for each in works if each.sent is not None]:
        text += f"; medians {statistics.median(each.sharded for each in works):.0%} sharded"
        text += f" and {statistics.median(sent):.2f}× the bytes"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(GROUPS), help="a class is judged anew")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "models.jsonl")
    parser.add_argument("--again", nargs="+", choices=[*VERDICTS, "wasteful"], default=[])
    parser.add_argument("--every", type=int, default=1, help="take every Nth class of a group")
    parser.add_argument("--target", default="local", help="'distributed' runs the exported code")
    parser.add_argument("--nice", type=int, default=15, help="how far to yield to other work")
    options = parser.parse_args()
    os.nice(options.nice)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    causal, *rest = (sweep(group, options) for group in GROUPS)
    others = [each for verdicts in rest for each in verdicts]
    is_right = not any(each.kind in ("wrong", "crashed") for each in causal + others)
    is_efficient = bool(causal or others) and all(
        sum(each.is_efficient for each in verdicts) >= goal * len(verdicts)
        for verdicts, goal in ((causal, GOAL_OF_CAUSAL), (others, GOAL_OF_OTHERS))
    )
    return int(not (is_right and is_efficient))


if __name__ == "__main__":
    sys.exit(main())
