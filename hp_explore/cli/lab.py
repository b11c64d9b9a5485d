"""`hp-explore lab`: JupyterLab on the user's own copy of the notebooks."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def lab(options: argparse.Namespace) -> int:
    folder = Path(options.folder).expanduser().resolve()
    kept = copy_notebooks(folder)
    print(f"Your notebooks are in {folder}.", file=sys.stderr)
    if kept:
        print(
            f"Kept as you have them: {', '.join(kept)}. Delete one to get this version's.",
            file=sys.stderr,
        )
    if options.copy_only:
        return 0
    command = [
        *(sys.executable, "-m", "jupyterlab"),
        "--LabApp.default_url=/lab/tree/start.ipynb",
        *options.jupyter,
    ]
    if os.name == "posix" and os.geteuid() == 0:  # As in most containers.
        command.append("--allow-root")
    sys.stderr.flush()
    if sys.platform == "win32":  # There, exec gives the prompt back and quotes no argument.
        with subprocess.Popen(command, cwd=folder) as server:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the server.
            return server.wait()
    os.chdir(folder)
    os.execv(sys.executable, command)


def shipped_notebooks() -> Path:
    """A wheel has them inside the package; a checkout beside it."""
    return next(filter(Path.is_dir, (PACKAGE / "notebooks", PACKAGE.parent / "notebooks")))


def copy_notebooks(folder: Path) -> list[str]:
    """Copy the notebooks that `folder` lacks. Return those that it has in another version."""
    shipped = shipped_notebooks()
    folder.mkdir(parents=True, exist_ok=True)
    kept = []
    for file in sorted(filter(Path.is_file, shipped.rglob("*"))):
        name = file.relative_to(shipped)
        copy = folder / name
        if any(part.startswith((".", "__")) for part in name.parts):
            continue
        if not os.path.lexists(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        elif not copy.is_file() or copy.read_bytes() != file.read_bytes():
            kept.append(str(name))
    return kept
