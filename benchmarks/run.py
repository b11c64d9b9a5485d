"""Run every benchmark, or those named: `python benchmarks/run.py [inference screen ...]`.

Prints a Markdown table, and exits with 1 if a row misses its goal.
"""

import argparse
import importlib
import sys
from pathlib import Path

from measure import Row, in_new_process, show

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem.removeprefix("bench_") for path in FOLDER.glob("bench_*.py"))


def measure(name: str) -> list[Row]:
    sys.path.insert(0, str(FOLDER.parent))
    return importlib.import_module(f"bench_{name}").rows()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    print("| Work | Beside | Ours | Theirs | Ratio | Goal | Holds |\n|---|---|--:|--:|--:|--:|---|")
    holds = True
    for name in names:
        rows = in_new_process(measure, name)
        show(rows)
        holds &= all(row.holds for row in rows)
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
