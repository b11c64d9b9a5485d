"""Finds the command that starts training in a shell script, with its devices and its flags."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hp_explore.errors import PlanError
from hp_explore.importers.shell import Command, Script, read_script, readable, unknown_in
from hp_explore.importers.trainers.settings import Settings
from hp_explore.plan.document import MAX_BYTES
from hp_explore.plan.files import read_file

LAUNCHER = r"torchrun|ft_launcher|torch\.distributed\.(?:run|launch)|accelerate|deepspeed"
_STARTS_PROCESSES = re.compile(rf"(?:.*/)?({LAUNCHER}|srun|mpirun|mpiexec|run_train\.sh)")
_PROGRAM = re.compile(r"[^-].*\.py|.*run_train\.sh")
_NOT_TRAINING = ("which", "command", "type", "cp", "cat", "ls", "git", "mkdir", "cd", "pkill")
_SBATCH = re.compile(r"^#SBATCH([ \t][^#\n]*)", re.MULTILINE)
_OPTION = re.compile(r"\s(-[Nn](?=[0-9])|--?[\w-]++(?=[= \t]))[= \t]*+([^\s=-]\S*)")
_SLURM_VARIABLES = {
    ("--nodes", "-N"): ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    ("--ntasks", "-n"): ("SLURM_NTASKS", "SLURM_NPROCS"),
    ("--ntasks-per-node",): ("SLURM_NTASKS_PER_NODE",),
    ("--gpus-per-node", "--gres"): ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}
_SETS_UP_PYTHON = re.compile(r"activate|conda|mamba|rc$|profile")


def decoded(raw: bytes, name: str) -> str:
    if len(raw) > MAX_BYTES:
        raise PlanError(f"{name}: It is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        return re.sub(r"\r\n?", "\n", raw.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise PlanError(f"{name}: It is not UTF-8 text; save it as UTF-8.") from None


@dataclass
class Files:
    """The other files that a job names: those that its script writes, or those near it."""

    folder: Path
    written: dict[str, str]

    def find(self, name: str) -> bytes | None:
        if name in self.written:
            return self.written[name].encode()
        # A path is relative to where the job is started, or to a folder that is not known here.
        path, base = Path(readable(name).replace("\0", "")), posixpath.basename(name)
        paths = [self.folder / path, path, *[self.folder / base] * (not unknown_in(base))]
        return next((read_file(each) for each in paths if _is_file(each)), None)

    def text(self, name: str) -> str | None:
        return None if (raw := self.find(name)) is None else decoded(raw, readable(name))

    def named_by(self, settings: Settings, key: str) -> tuple[bytes, str]:
        path = settings.path(key)
        if (raw := self.find(path)) is None:
            raise settings.error(
                key, f"There is no file {readable(path):.200}. Put it beside this one."
            )
        return raw, readable(path)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False


@dataclass
class Launch:
    launcher: str
    options: Settings  # The launcher's.
    program: str
    settings: Settings  # The program's.
    devices: int | None
    nodes: int | None
    files: Files
    variables: dict[str, str]
    notes: list[str]


def launch_in(text: str, name: str, folder: Path) -> Launch:
    files, slurm = Files(folder, {}), _slurm_variables(text)
    script = read_script(text, name, slurm, files.text)
    files.written = script.files
    command = _training_command(script, name)
    words, places = command.words, command.places
    starters = [at for at, word in enumerate(words) if _STARTS_PROCESSES.fullmatch(word)]
    first = starters[-1] if starters else 0
    program = next((at for at in range(first, len(words)) if _is_program(words, at)), -1)
    if program < 0 and starters:
        raise PlanError(f"{places[first]}: No Python file or module follows {words[first]}.")
    options, settings = Settings(), Settings()
    options.add_flags(_long_options(words[first : program + 1][:-1]), places[first:program])
    settings.add_flags(words[program + 1 :], places[program + 1 :])
    variables = {key: value[0] for key, value in command.variables.items() if value}
    launcher = posixpath.basename(words[first]) if starters else ""
    notes = list(_assumptions(script))
    devices, nodes = _devices(launcher, options, variables)
    own = readable(words[program]) if program >= 0 else ""
    return Launch(launcher, options, own, settings, devices, nodes, files, variables, notes)


def _slurm_variables(text: str) -> dict[str, str]:
    pairs = _OPTION.findall("".join(_SBATCH.findall(text)))
    given = {option: value.rpartition(":")[2] for option, value in pairs}
    return {
        variable: given[option]
        for options, variables in _SLURM_VARIABLES.items()
        for option in options
        for variable in variables
        if given.get(option, "").isdecimal()
    }


def _is_program(words: list[str], at: int) -> bool:
    if _PROGRAM.fullmatch(words[at]):
        return True
    if at and words[at - 1] in ("-m", "--module"):
        return not _STARTS_PROCESSES.fullmatch(words[at])
    # A variable that holds its path: no option's value, and followed by the program's own flags.
    follows_option = not at or (words[at - 1].startswith("-") and "=" not in words[at - 1])
    has_flags = "".join(words[at + 1 : at + 2]).startswith("--")
    is_last = not any(map(_PROGRAM.fullmatch, words[at:])) if unknown_in(words[at]) else False
    return is_last and has_flags and not follows_option and not words[at].startswith("-")


def _training_command(script: Script, name: str) -> Command:
    def flags(command: Command) -> int:
        return sum(word.startswith("--") for word in command.words)

    commands = [each for each in script.commands if each.words[0] not in _NOT_TRAINING]
    commands = [each for each in commands if not {"pip", "pip3", "install"} & {*each.words[:3]}]
    stray = [each for each in commands if each.words[0].startswith("--")]
    programs = [each for each in commands if any(map(_PROGRAM.fullmatch, each.words))]
    launched = [
        each
        for each in commands
        if any(re.fullmatch(rf"(.*/)?({LAUNCHER}|run_train\.sh)", word) for word in each.words)
        and each.words[1:2] not in (["config"], ["env"])
    ]
    found = launched or [max(programs, key=flags)] if launched or programs else []
    if stray and found:
        raise PlanError(
            f"{stray[0].places[0]}: {readable(stray[0].words[0]):.60} begins a command of its own, "
            "so the job would not get it. The line before must end in a backslash, with no space "
            "or comment after it and no line between."
        )
    if stray:  # The flags alone.
        words = [word for each in stray for word in each.words]
        return Command(words, [place for each in stray for place in each.places], {})
    if not found:
        raise PlanError(
            f"{name}: It starts no training: no torchrun, accelerate launch, deepspeed or Python "
            "file. If it starts another script, import that one."
            + "".join(f" {note}" for note in _assumptions(script))
        )
    for other in found[1:]:
        if other.words != found[0].words:
            raise PlanError(
                f"{other.places[0]}: This starts another job than {found[0].places[0]}. Leave "
                "one of them."
            )
    return found[0]


def _long_options(words: list[str]) -> list[str]:
    return [{"-n": "--ntasks", "-np": "--ntasks", "-N": "--nodes"}.get(w, w) for w in words]


def _assumptions(script: Script) -> Iterator[str]:
    if script.unset:
        names = ", ".join(list(dict.fromkeys(script.unset))[:20])
        yield f"It tests {names}, which it does not set; it was read as if those were empty."
    if missing := [path for path in script.not_found if not _SETS_UP_PYTHON.search(path)]:
        yield f"It sources {', '.join(missing[:20])}, which was not found, and so not read."


def _devices(
    launcher: str, options: Settings, variables: dict[str, str]
) -> tuple[int | None, int | None]:
    """Count the devices and the nodes."""

    def variable(name: str) -> int | None:
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text := variables.get(name, "")) else None

    def option(*keys: str, default: int | None = None) -> int | None:
        texts = [" ".join(options.words(key)[:1]) for key in keys if key in options]
        # Of an elastic range of nodes, the most.
        found = re.fullmatch(r"(?:[0-9]+:)?([0-9]{1,9})", texts[0]) if texts else None
        return int(found[1]) if found else None if texts else default

    nodes, each = variable("SLURM_NNODES"), variable("SLURM_GPUS_PER_NODE")
    if launcher == "accelerate":
        return option("num_processes"), nodes
    if launcher == "run_train.sh":
        return variable("NGPU") or 8, 1
    if launcher == "deepspeed":
        listed = "hostfile" in options or "include" in options
        nodes = option("num_nodes", default=nodes or (None if listed else 1))
        each = option("num_gpus", "num_accelerators", default=each)
    elif launcher in ("srun", "mpirun", "mpiexec"):
        if tasks := option("ntasks", default=variable("SLURM_NTASKS")):
            return tasks, nodes
        nodes = option("nodes", default=nodes)
        each = option("ntasks_per_node", default=variable("SLURM_NTASKS_PER_NODE"))
    elif launcher:
        usual = None if options.has_unknown_flags else 1
        nodes = option("nnodes", default=usual)
        each = option("nproc_per_node", default=usual) or each
    else:
        return variable("WORLD_SIZE"), nodes
    return nodes * each if nodes and each else None, nodes
