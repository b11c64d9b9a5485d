"""Safe changes to process-wide state, such as torch's random generator, from several threads."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

# Held while torch's own generators are seeded or drawn from. Never call a user's `progress` under
# it: that may wait for the explorer's lock, whose holder may be waiting for this one.
GENERATOR_LOCK = threading.RLock()


def shared_by_threads(
    manager: Callable[[], AbstractContextManager[object]],
) -> Callable[[], AbstractContextManager[None]]:
    """`manager`, entered by the first thread that comes and left by the last that goes.

    Were each to restore what it found, one would put back another's setting, not the user's.
    Within one thread it nests as `manager` does.
    """
    outermost, threads = contextlib.ExitStack(), set[int]()

    @functools.wraps(manager)
    @contextlib.contextmanager
    def shared() -> Iterator[None]:
        thread, nested = threading.get_ident(), contextlib.ExitStack()
        with GENERATOR_LOCK:
            if is_nested := thread in threads:
                nested.enter_context(manager())
            elif not threads:
                outermost.enter_context(manager())
            threads.add(thread)
        try:
            yield
        finally:
            with GENERATOR_LOCK:
                nested.close()
                if not is_nested:
                    threads.remove(thread)
                if not threads:
                    outermost.close()

    return shared
