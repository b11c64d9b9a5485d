"""`hp-explore site`: the course, or a teacher's own notebooks, as a static site."""

import argparse
import sys
from pathlib import Path

from hp_explore.cli.lab import shipped_notebooks
from hp_explore.course.site import write_site


def site(options: argparse.Namespace) -> int:
    folder = Path(options.folder).expanduser() if options.folder else shipped_notebooks()
    output = Path(options.output).expanduser()
    write_site(folder, output, lambda text: print(text, file=sys.stderr, flush=True))
    print(f"Open {output / 'index.html'}.")
    return 0
