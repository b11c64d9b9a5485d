"""Every causal language model class of transformers, tiny, through trace, tensor preset and run.

    python benchmarks/sweep_causal_lms.py [--results FILE] [--again VERDICT ...] [CLASS ...]

Each verdict is appended to the results file, so a sweep that was stopped goes on where it was.
It exits with 1 if a class is wrong or crashes, or if under 90% of those that run unsharded work.
"""

import argparse
import collections
import json
import multiprocessing
import os
import resource
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
os.environ.setdefault("OMP_NUM_THREADS", "1")

import transformers  # noqa: E402

from tests.support.causal_lms import class_names, verdict_on  # noqa: E402

VERDICTS = ("works", "refused", "wrong", "crashed", "not runnable")
CPU_SECONDS_A_CLASS = 300


def judge_apart(name: str) -> tuple[str, str]:
    """In a process of its own, so that one class can neither end the sweep nor affect the next."""

    def work(sender: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS_A_CLASS, CPU_SECONDS_A_CLASS))
        sender.send(verdict_on(name))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=work, args=(sender,))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return "crashed", f"the process died, or used its {CPU_SECONDS_A_CLASS} s of CPU"
    finally:
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("classes", nargs="*", help="judge these again; the default is all")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "causal_lms.jsonl")
    parser.add_argument("--again", nargs="+", choices=VERDICTS, default=[])
    parser.add_argument("--nice", type=int, default=15, help="how far to yield to other work")
    options = parser.parse_args()
    os.nice(options.nice)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    lines = map(json.loads, options.results.read_text().splitlines())
    found = {name: (verdict, detail) for name, verdict, detail in lines}
    names = options.classes or class_names()
    verdict_on("LlamaForCausalLM")  # What this imports, each process then has.
    for name in names:
        if options.classes or name not in found or found[name][0] in options.again:
            found[name] = judge_apart(name)
            with options.results.open("a") as results:
                print(json.dumps([name, *found[name]]), file=results)
        if options.classes or found[name][0] != "works":
            print(f"{name}: {': '.join(found[name])}", flush=True)
    counts = collections.Counter(found[name][0] for name in names)
    runnable = len(names) - counts["not runnable"]
    print(
        f"transformers {transformers.__version__}: {counts['works']} of the {runnable} classes "
        f"that run unsharded work. {', '.join(f'{counts[v]} {v}' for v in VERDICTS[1:])}."
    )
    return int(bool(counts["wrong"] or counts["crashed"]) or counts["works"] < 0.9 * runnable)


if __name__ == "__main__":
    sys.exit(main())
