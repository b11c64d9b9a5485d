"""Says why torch cannot be installed here, before pip fails with "no matching distribution".

`make` runs it with whatever Python it is given, so it keeps to syntax that old ones read.
"""

import platform
import sys

OLDEST, NEWEST = (3, 11), (3, 14)


def obstacle(python, macos, processor, is_pinned):
    """`macos` is its version, and "" on other systems. Gives None if nothing is in the way."""
    if not OLDEST <= python <= NEWEST:
        found = ".".join(map(str, python))
        return (
            f"Python 3.11 to 3.14 is needed, and this is {found}. Try: make lab PYTHON=python3.12"
        )
    if macos and processor != "arm64":
        return "torch has no build for Intel Macs. On Apple silicon, use an arm64 Python."
    if macos and int(macos.split(".")[0]) < 14 and is_pinned:
        return "The tested torch needs macOS 14. To let pip choose an older one: make lab PINS="
    return None


if __name__ == "__main__":
    facts = sys.version_info[:2], platform.mac_ver()[0], platform.machine()
    sys.exit(obstacle(*facts, is_pinned=bool(sys.argv[1:])))
