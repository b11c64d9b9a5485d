"""Writes files atomically where possible, keeping their owner, permissions and links."""

import errno
import os
import secrets
import shutil
import stat
import time
from pathlib import Path

_SECONDS_FOR_A_READER = 5
# These name a stream that the process has open, even where a shell has pointed it at a file.
_OPEN_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def write_file(path: str | os.PathLike[str], text: str) -> None:
    """Write wherever `open` would and could. A failure leaves an ordinary file as it was."""
    named, content = Path(path).expanduser(), text.encode()
    try:
        try:
            old = named.stat()
        except FileNotFoundError:
            return _replace(named.resolve(), content, None)
        if not stat.S_ISREG(old.st_mode) or str(named).startswith(_OPEN_STREAMS):
            return _stream(named, content)
        if not os.access(named, os.W_OK):  # A rename would not ask.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if old.st_nlink > 1:
            return _overwrite(named, content)
        try:
            _replace(named.resolve(), content, old)
        except OSError as error:
            # The folder or the owner is someone else's, or the file is mounted on its own.
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EBUSY, errno.EROFS):
                raise
            _overwrite(named, content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _replace(target: Path, content: bytes, old: os.stat_result | None) -> None:
    """Rename a finished temporary file over `target`. It gets the old permissions first."""
    temporary = target.with_name(f".hp-explore-{secrets.token_hex(8)}.tmp")
    file = temporary.open("xb")
    try:
        with file:
            if old:
                made = temporary.stat()
                if (made.st_uid, made.st_gid) != (old.st_uid, old.st_gid):
                    os.chown(temporary, old.st_uid, old.st_gid)
                shutil.copystat(target, temporary)
                os.utime(temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _overwrite(target: Path, content: bytes) -> None:
    """Write in place. The old content keeps its space until the end, so it can be put back."""
    before = target.read_bytes()

    def put(data: bytes) -> None:
        with target.open("r+b") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            file.truncate()

    try:
        put(content)
    except BaseException:
        put(before)
        raise


def _stream(target: Path, content: bytes) -> None:
    with open(_open_pipe(target) if target.is_fifo() else target, "ab") as stream:
        stream.write(content)


def _open_pipe(pipe: Path) -> int:
    """Open a named pipe with a timeout. A plain `open` would wait for a reader for ever."""
    deadline = time.monotonic() + _SECONDS_FOR_A_READER
    while time.monotonic() < deadline:
        try:
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            time.sleep(0.02)
        else:
            os.set_blocking(descriptor, True)
            return descriptor
    raise OSError(errno.ENXIO, "It is a pipe, and nothing reads from it")
