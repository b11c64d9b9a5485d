"""Saving changes a file's content and nothing else about it, whatever kind of file it is."""

import errno
import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import hp_explore as hp
from hp_explore.plan import writing

PLAN = hp.Plan(hp.Mesh(tp=2))
TEXT = "format: 2\nmesh: [tp: 2]\n"
LONGER = "# An older file, longer than the new one.\n"
SAVERS = {
    "plan": (PLAN.save, "mesh: [tp: 2]"),
    "export": (
        lambda path: hp.infer(hp.trace(torch.neg, (torch.ones(2),)), PLAN).export(path, "python"),
        "import torch",
    ),
    "picture": (lambda path: hp.course.picture(PLAN.mesh).save(path), "</svg>"),
}


def failing(number):
    def fail(*args):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def file(tmp_path):
    (tmp_path / "plan.yaml").write_text(LONGER)
    return tmp_path / "plan.yaml"


@pytest.mark.parametrize("saver", SAVERS)
def test_a_pipe_stays_a_pipe_and_its_reader_gets_the_text(tmp_path, saver):
    (save, expected), pipe, read = SAVERS[saver], tmp_path / "pipe", []
    os.mkfifo(pipe)
    (tmp_path / "link").symlink_to(pipe)
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)
    reader.start()
    save(tmp_path / "link")
    reader.join(60)
    assert pipe.is_fifo() and (tmp_path / "link").is_symlink()
    assert expected in read[0]


def test_a_pipe_that_nothing_reads_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SECONDS_FOR_A_READER", 0.05)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="nothing reads"):
        PLAN.save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_device_is_written_to():
    screen, terminal = os.openpty()
    try:
        PLAN.save(os.ttyname(terminal))
        assert stat.S_ISCHR(os.stat(os.ttyname(terminal)).st_mode)
        assert os.read(screen, 9) == b"format: 2"
    finally:
        os.close(screen)
        os.close(terminal)


def test_standard_output_is_added_to_even_where_it_is_a_file(file):
    code = "import hp_explore as hp; hp.Plan(hp.Mesh(tp=2)).save('/dev/fd/1'); print('after')"
    with file.open("a") as output:
        subprocess.run([sys.executable, "-c", code], stdout=output, check=True)
    assert file.read_text() == f"{LONGER}{TEXT}after\n"


def test_every_name_of_a_hard_link_gets_the_text(file):
    os.link(file, other := file.with_name("other.yaml"))
    PLAN.save(file)
    assert other.read_text() == TEXT and other.samefile(file)


def test_a_failure_in_place_puts_the_old_content_back(file, monkeypatch):
    os.link(file, file.with_name("other.yaml"))
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError, match=r"No space.*plan\.yaml"):
        PLAN.save(file)
    assert file.read_text() == LONGER


def test_a_link_to_a_missing_file_makes_that_file(tmp_path):
    (tmp_path / "link.yaml").symlink_to("real.yaml")
    PLAN.save(tmp_path / "link.yaml")
    assert (tmp_path / "link.yaml").is_symlink() and (tmp_path / "real.yaml").read_text() == TEXT


def test_a_folder_and_a_loop_of_links_are_refused_by_name(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for path, number in ((tmp_path, errno.EISDIR), (tmp_path / "loop", errno.ELOOP)):
        with pytest.raises(OSError) as refusal:
            PLAN.save(path)
        assert (refusal.value.errno, refusal.value.filename) == (number, str(path))
    assert os.listdir(tmp_path) == ["loop"]


def test_a_file_that_may_not_be_written_is_not_replaced(file, monkeypatch):
    file.chmod(0o444)
    if os.geteuid() == 0:  # Whom no mode stops.
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(PermissionError):
        PLAN.save(file)
    assert file.read_text() == LONGER


def test_a_private_file_is_never_readable_by_others_and_keeps_its_owner(file, monkeypatch):
    file.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    os.utime(file, (0, 0))
    old, modes = file.stat(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: modes.append(os.fstat(descriptor).st_mode))
    PLAN.save(file)
    new = file.stat()
    assert (modes, new.st_uid, new.st_gid) == ([old.st_mode], old.st_uid, old.st_gid)
    assert new.st_mtime > 0


@pytest.mark.parametrize("number", [errno.EACCES, errno.EBUSY])
def test_a_file_that_cannot_be_renamed_over_is_written_in_place(file, monkeypatch, number):
    monkeypatch.setattr(Path, "replace", failing(number))
    PLAN.save(file)
    assert (file.read_text(), os.listdir(file.parent)) == (TEXT, [file.name])
