"""The `hp-explore` command."""

import io
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Sequence

from hp_explore.cli.options import parse
from hp_explore.cli.output import NO_ANSWER, complain, show
from hp_explore.errors import ExploreError

__all__ = ["main"]

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0 for yes, 1 for no, and 2 where there is no answer."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A CI job's locale may know only ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            # A command's own module is imported only now: most of them load torch.
            return pkgutil.resolve_name(f"{__name__}.{options.command}:{options.command}")(options)
    except BrokenPipeError:  # As with `| head`. Python would complain again on leaving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return NO_ANSWER
    except ExploreError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except KeyboardInterrupt:
        complain("interrupted")
        return _INTERRUPTED
    except Exception:  # Left to Python, it would exit with 1, which says that the plan is wrong.
        message = f"an unexpected error. Please report it, with this:\n{traceback.format_exc()}"
    complain(message)
    if getattr(options, "json", False):
        show(options, {"ok": False, "error": message}, "")
    return NO_ANSWER
