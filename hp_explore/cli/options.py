"""The command line's arguments. It loads no torch, so that help and usage errors are quick."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from importlib import metadata

from hp_explore.cli.step import PLAN_FLAGS, add_step_options, parse_with_recompute
from hp_explore.errors import LayoutError
from hp_explore.exporters import FORMATS
from hp_explore.layout import Mesh

_MODEL = "a Hugging Face id, a folder or config.json, or file.py:function"
_PLAN = "a plan file, or a job of Megatron-LM, torchtitan, accelerate or DeepSpeed"
_SIZE = re.compile(r"([0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?) *([kmgt]i?|)(b?)")
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_UNITS |= {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", 1)}


def parse(arguments: Sequence[str]) -> Namespace:
    about = "Explore, check and export sharding plans for PyTorch models."
    parser = ArgumentParser(prog="hp-explore", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=metadata.version("hp-explore"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *positional: str, epilog: str = "") -> ArgumentParser:
        text = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(
            name, help=summary, description=text, epilog=epilog or None, allow_abbrev=False
        )
        for each in positional:
            added.add_argument(each, help={"model": _MODEL, "plan": _PLAN}.get(each, "a plan file"))
        return added

    lab = command(
        "lab",
        "open JupyterLab on your copy of the notebooks",
        epilog="Other options, such as --port=8890, go to JupyterLab.",
    )
    lab.add_argument("--folder", default="hp-explore-notebooks", help="(default: %(default)s)")
    lab.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")

    site = command("site", "run the course, and write it as a static site")
    site.add_argument("-o", "--output", default="course-site", help="(default: %(default)s)")
    site.add_argument("--folder", help="your own notebooks (default: the course)")

    report = command("report", "write one HTML page about a plan", "model", "plan")
    report.add_argument("-o", "--output", default="report.html", help="(default: %(default)s)")

    check = command(
        "check",
        "check a plan against the unsharded model, and that it fits",
        "model",
        "plan",
        epilog="Exits with 1 if it is wrong or does not fit, and with 2 if it cannot be checked.",
    )
    check.add_argument(
        "--target", help="where to run (default: local; under torchrun, distributed)"
    )
    check.add_argument("--device", help="cpu, cuda or cuda:N (default: every GPU, or the CPU)")
    check.add_argument("--no-run", action="store_true", help="only infer and estimate")
    check.add_argument("--allow-imports", action="store_true", help="run the plan's source rules")

    search = command(
        "search", "find the fastest plans that fit", "model", epilog="Exits with 1 if nothing fits."
    )
    where = search.add_mutually_exclusive_group(required=True)
    where.add_argument("--mesh", type=_mesh, help="such as dp=2,tp=4")
    where.add_argument("--devices", type=_count, metavar="N", help="choose the mesh too")
    where.add_argument("--pins", metavar="PLAN", help="keep this plan's mesh and pins")
    where.add_argument("--beat", metavar="PLAN", help="on as many devices as this plan or job has")
    where.add_argument("--fewest", action="store_true", help="the fewest devices, and more")
    search.add_argument("--token-budget", type=float, metavar="N", help="for --fewest, as in 15e12")
    search.add_argument("--time-limit", type=float, metavar="SECONDS", help="(default: 30, or 120)")
    search.add_argument("-o", "--output", metavar="PLAN", help="save the best plan")

    diff = command(
        "diff", "compare two plans", "before", "after", epilog="Exits with 1 if they differ."
    )
    diff.add_argument("--model", help=f"also compare their estimates on {_MODEL}")

    export = command("export", "write a plan in another form", "model", "plan")
    export.add_argument("-o", "--output", help="the file, or - for standard output")
    export.add_argument(
        "-f", "--format", choices=FORMATS, metavar="FORMAT", help=", ".join(FORMATS)
    )
    export.add_argument(
        "--script", metavar="FILE", help="also write a training script for torchrun"
    )

    export.add_argument(
        "--nearest", action="store_true", help="if a trainer cannot run it, the nearest that it can"
    )

    calibrate = command(
        "calibrate",
        "measure the attached devices, and write a hardware file",
        epilog="For several nodes, run it on each: torchrun ... -m hp_explore calibrate",
    )
    calibrate.add_argument("-o", "--output", default="cluster.yaml", help="(default: %(default)s)")
    calibrate.add_argument("--like", metavar="CARD", help="(default: known by the device's name)")
    calibrate.add_argument("--device", help="cpu, cuda or cuda:N (default: every GPU, or the CPU)")
    calibrate.add_argument("--force", action="store_true", help="replace the file if it exists")

    selftest = command(
        "selftest",
        "test this installation on the attached devices, for a bug report",
        epilog="Takes under five minutes. Exits with 1 if a check fails, and 2 if time runs out.",
    )
    selftest.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPUs, then the CPU)")
    selftest.add_argument("--only", default="", metavar="TEXT", help="filter checks by name")
    selftest.add_argument("--json", action="store_true", help="print JSON")

    for each in (report, check, search, diff, export):
        _add_model_options(each)
        _add_estimate_options(each, prints_figures=each in (check, search, diff))
        add_step_options(each)
    options, rest = parse_with_recompute(parser, arguments)
    if rest and options.command != "lab":
        commands.choices[options.command].error(f"unrecognized arguments: {' '.join(rest)}")
    if options.command == "export" and not options.format and options.output in (None, "-"):
        export.error("name a file with --output, or a format with --format")
    for flag in (f"--{name}".replace("_", "-") for name in PLAN_FLAGS if vars(options).get(name)):
        is_of_plan = flag in ("--microbatches", "--schedule")
        if options.command == "search" and is_of_plan and not (options.pins or options.beat):
            search.error(f"{flag} changes a plan's step, so give a plan with --pins")
        if options.command == "diff" and not options.model:
            diff.error(f"{flag} changes only the estimates, so give --model")
    if options.command == "search" and options.token_budget is not None and not options.fewest:
        search.error("--token-budget goes with --fewest")
    if options.command == "report":
        vars(options).update(command="export", format="report", script=None, nearest=False)
    options.jupyter = [each for each in rest if each != "--"]
    return options


def _add_model_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("a Hugging Face model")
    group.add_argument("--batch", type=_count, metavar="N", help="(default: the plan's, or 8)")
    group.add_argument("--tokens", type=_count, metavar="N", help="(default: the plan's, or 128)")
    group.add_argument("--pretrained", action="store_true", help="load its weights")
    group.add_argument("--trust-remote-code", action="store_true", help="allow its custom code")


def _add_estimate_options(parser: ArgumentParser, prints_figures: bool) -> None:
    group = parser.add_argument_group("estimates")
    group.add_argument(
        "--hardware", default="h100", help="a card such as h100 (default), or a hardware file"
    )
    group.add_argument("--memory", type=_bytes, metavar="SIZE", help="of one device, such as 40GB")
    group.add_argument(
        "--trainer",
        help="torchtitan, megatron, accelerate, nanotron or fsdp (default: the job's, or torch)",
    )
    group.add_argument(
        "--world-size", type=_count, metavar="N", help="the devices of a job that does not say"
    )
    if prints_figures:
        group.add_argument("--inference", action="store_true", help="no gradients or optimizer")
        parser.add_argument("--json", action="store_true", help="print JSON, in bytes and seconds")


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text.strip()) or not int(text):
        raise ArgumentTypeError(f"expected a whole number from 1 up, not {text!r:.40}")
    return int(text)


def _mesh(text: str) -> Mesh:
    entries = re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text).strip(", "))
    sizes = {name: size for name, _, size in (entry.partition("=") for entry in entries)}
    if len(sizes) < len(entries) or not all(sizes.values()):
        raise ArgumentTypeError(f"name each axis once, as in dp=2,tp=4; not {text!r:.60}")
    try:
        return Mesh(**{name: _count(size) for name, size in sizes.items()})  # type: ignore[arg-type]
    except LayoutError as error:
        raise ArgumentTypeError(str(error)) from None


def _bytes(text: str) -> float:
    match = _SIZE.fullmatch(text.strip().lower())
    # A bare 80 is refused: it could be GB or GiB.
    if not match or not float(match[1]) or (not any(match.groups()[1:]) and float(match[1]) < 1e4):
        raise ArgumentTypeError(f"give a size such as 80GB or 74.5GiB, not {text!r:.40}")
    return float(match[1]) * _UNITS[match[2]]
