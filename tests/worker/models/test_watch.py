"""What counts as a change to a loaded file, and what does not."""

import os
import shutil
import time

import pytest

from kvrelay_worker.errors import FileChangedError
from kvrelay_worker.models.watch import FileWatch


@pytest.fixture
def path(tmp_path):
    (tmp_path / "other").write_bytes(b"y" * 100)
    (path := tmp_path / "model").write_bytes(b"x" * 100)
    time.sleep(0.02)  # file times advance in ticks
    return path


def watching(path):
    watch = FileWatch()
    watch.add([path])
    watch.check_after_load()
    return watch


def overwrite_and_set_the_time_back(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(b"z")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_through_another_name(path):
    path.rename(moved := path.with_name("moved"))
    moved.write_bytes(b"z" * 100)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: shutil.copy(path.with_name("other"), path),
        lambda path: os.truncate(path, 10),
        overwrite_and_set_the_time_back,
        write_through_another_name,
    ],
)
def test_a_write_is_noticed_and_not_forgotten(path, change):
    watch = watching(path)
    change(path)
    for _ in range(2):
        with pytest.raises(FileChangedError, match=f"{path} was changed"):
            watch.check()


@pytest.mark.parametrize(
    "harmless",
    [
        lambda path: path.with_name("other").replace(path),
        lambda path: path.rename(path.with_name("old")),
        lambda path: path.unlink(),
        lambda path: path.chmod(0o400),
        lambda path: path.with_name("link").hardlink_to(path),
        lambda path: path.read_bytes(),
    ],
    ids=["replaced", "moved", "removed", "chmod", "linked", "read"],
)
def test_what_leaves_the_content_alone_is_no_change(path, harmless):
    watch = watching(path)
    with path.open("r+b", buffering=0) as same_file:
        harmless(path)
        watch.check()
        watch.check()
        same_file.write(b"z")
    with pytest.raises(FileChangedError):
        watch.check()


def test_a_rename_during_the_load_is_a_change(path):
    watch = FileWatch()
    watch.add([path])
    path.with_name("other").replace(path)
    with pytest.raises(FileChangedError, match="replaced while it was being loaded"):
        watch.check_after_load()
