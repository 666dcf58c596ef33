"""Outputs are whole or absent, whatever cuts a run short."""

import contextlib
import errno
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from boxforge.errors import InputError, NoSpaceError
from boxforge.files import commit
from boxforge.files.commit import recover
from boxforge.files.writing import check_output, committing, staged, staging_for, write_atomically
from boxforge.models import read_model
from tests.support.paths import SAMPLE

OLD = {"model": "old", "engine": "old", "sub/stale": "old", "manifest": "old", "notes": "mine"}
NEW = {"model": "new", "deep/er/added": "new", "manifest": "new", "notes": "mine"}
NAMES = ["model", "engine", "sub/stale", "deep/er/added", "never", "manifest"]
STEPS = ("replace", "unlink", "rmdir", "mkdir", "fsync")


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder, hidden=True):
    files = {str(one.relative_to(folder)): one for one in folder.rglob("*") if one.is_file()}
    return {name: one.read_text() for name, one in files.items() if hidden or name[0] != "."}


def write_new(folder):
    with staged(folder, NAMES) as staging:
        fill(staging, {name: text for name, text in NEW.items() if name != "notes"})


@contextlib.contextmanager
def at_step(count, event):
    """`event` happens before that call to the file system. The list tells whether it came."""
    calls, came = itertools.count(), []

    def watched(function):
        def call(*arguments, **options):
            if next(calls) == count:
                came.append(True)
                event()
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in STEPS[:-1]:  # Python 3.10's Path does not look these up in os.
            patch.setattr(Path, name, watched(getattr(Path, name)))
        patch.setattr(os, "fsync", watched(lambda _: None))
        yield came


def send(number):
    return lambda: os.kill(os.getpid(), number)


def is_killed(action, count):
    if not (child := os.fork()):
        try:
            with at_step(count, send(signal.SIGKILL)):
                action()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def kill_at_every_step(root):
    """In a small process of its own, which forks quickly."""
    undone = 0
    for count in itertools.count():
        folder = fill(root / str(count), OLD)
        if not is_killed(lambda: write_new(folder), count):  # noqa: B023
            break
        seen = contents(folder, hidden=False)
        assert not {"old", "new"} <= set(seen.values()), count
        assert "manifest" not in seen or seen in (OLD, NEW), count
        if seen not in (OLD, NEW):
            undone += 1
            copy = shutil.copytree(folder, root / f"copy{count}", copy_function=shutil.copyfile)
            recover(copy)
            assert contents(copy) == OLD, count
            is_killed(lambda: recover(folder), count % 9)  # noqa: B023
        recover(folder)
        assert contents(folder, hidden=False) in (OLD, NEW), count
        write_new(folder)
        assert contents(folder, hidden=False) == NEW, count
        assert not any(contents(folder)[n] for n in contents(folder).keys() - NEW.keys()), count
    assert undone > 5 and contents(folder) == NEW


def test_a_kill_at_any_step_never_mixes_files_and_the_next_run_mends_it(tmp_path):
    script = f"from {__name__} import *; os.fsync = id; kill_at_every_step(Path(sys.argv[1]))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, env=environment)


def full_disk():
    raise OSError(errno.ENOSPC, "full")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, None])
def test_a_signal_or_a_full_disk_at_any_step_leaves_one_whole_set(number, tmp_path, request):
    if number:
        before = signal.signal(number, signal.default_int_handler)
        request.addfinalizer(lambda: signal.signal(number, before))
    for count in itertools.count():
        folder, stopped = fill(tmp_path / str(count), OLD), False
        try:
            with at_step(count, send(number) if number else full_disk) as came:
                write_new(folder)
        except (KeyboardInterrupt, NoSpaceError):
            stopped = True
        assert not list(folder.glob(".*")), count
        if number:
            assert contents(folder) in (OLD, NEW) and stopped == bool(came), count
        else:
            assert contents(folder) == (OLD if stopped else NEW), count
        if not came:
            break
    assert count > 20


def test_a_write_that_the_kernel_refuses_names_the_output(tmp_path):
    path, limits = fill(tmp_path, OLD) / "model", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(NoSpaceError, match=f"cannot write {path}: File too large"):
            write_atomically(path, bytes(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == OLD


def test_runs_at_once_take_turns_and_keep_each_others_scratch(tmp_path):
    names, seen = ["a", "b", "c/d"], []

    def look():
        seen.append({(tmp_path / name).read_text() for name in names})

    def run(text):
        for _ in range(5):
            with staging_for(tmp_path) as staging:
                fill(staging, dict.fromkeys(names, text))
                with committing(staging, tmp_path) as move_in:
                    look()
                    move_in(names)

    fill(tmp_path, dict.fromkeys(names, "first"))
    threads = [threading.Thread(target=run, args=text) for text in "xyz"]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert [len(one) for one in seen] == [1] * 15 and sorted(contents(tmp_path)) == names


def half_committed(folder, changes):
    journal = json.dumps({"format": 1, "inode": 0, "changes": changes})
    return fill(folder, {".boxforge-commit/journal.json": journal, ".boxforge-commit/old/a": "old"})


def test_mending_spares_what_the_user_has_put_there_since(tmp_path):
    recover(fill(half_committed(tmp_path, [["a", True, "0" * 64]]), {"a": "mine"}))
    (earlier,) = tmp_path.glob("earlier-files-*/a")
    assert contents(tmp_path) == {"a": "mine", str(earlier.relative_to(tmp_path)): "old"}


@pytest.mark.parametrize("name", ["../a", "link/a", "{outside}/a", 3])
def test_a_journal_cannot_lead_out_of_its_folder(name, tmp_path):
    name = name.format(outside=tmp_path) if isinstance(name, str) else name
    folder = half_committed(tmp_path / "out", [[name, True, None]])
    (folder / "link").symlink_to(tmp_path)
    with pytest.raises(InputError, match="journal cannot be used"):
        recover(folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_folder_that_is_in_the_way_stays(tmp_path):
    mine = {"model/mine": "mine", "engine/mine": "mine"}
    with pytest.raises(InputError, match="is not a file"):
        write_new(fill(tmp_path, mine))
    assert contents(tmp_path) == mine


def test_links_and_permissions(tmp_path):
    folder, kept = fill(tmp_path / "out", OLD), fill(tmp_path / "kept", {"a": "a", "b": "b"})
    (folder / "model").unlink()
    (folder / "model").symlink_to(kept / "a")
    for path in (folder / "manifest", kept / "b"):
        path.chmod(0o640)
    for name, target in [("folder", folder), ("file", kept / "b"), ("ahead", kept / "c")]:
        (tmp_path / name).symlink_to(target)
    write_new(tmp_path / "folder")
    write_atomically(tmp_path / "file", b"new")
    write_atomically(tmp_path / "ahead", b"new")
    assert contents(folder) == NEW and contents(kept) == {"a": "a", "b": "new", "c": "new"}
    assert {one.stat().st_mode & 0o777 for one in (folder / "manifest", kept / "b")} == {0o640}
    assert (folder / "model").stat().st_mode == (folder / "notes").stat().st_mode


def test_a_subfolder_on_another_file_system(tmp_path):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        (tmp_path / "deep").symlink_to(fill(Path(other), {"er/added": "old"}))
        write_new(tmp_path)
        assert contents(Path(other)) == {"er/added": "new"}


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/null", "loop", "absent/../model"])
def test_what_is_no_place_for_a_file_is_refused(name, tmp_path):
    (fill(tmp_path, OLD) / "loop").symlink_to("loop")
    with pytest.raises(InputError):
        check_output(tmp_path / name)


def test_without_the_folders_lock_a_reader_still_waits_for_the_moves(tmp_path, monkeypatch):
    monkeypatch.setattr(commit, "locked", contextlib.nullcontext)
    reader, move = threading.Thread(target=recover, args=[fill(tmp_path, OLD)]), commit._move

    def move_and_read(*paths):
        move(*paths)
        if not reader.ident:
            reader.start()
            reader.join(0.2)

    monkeypatch.setattr(commit, "_move", move_and_read)
    write_new(tmp_path)
    reader.join()
    assert contents(tmp_path) == NEW


def test_a_record_that_cannot_be_removed_is_named(tmp_path):
    fill(tmp_path, OLD | {commit.COMMIT: "a file"})
    with pytest.raises(InputError, match="is in the way"):
        write_new(tmp_path)


def test_a_damaged_journal_does_not_keep_a_model_from_being_read(tmp_path):
    fill(tmp_path, {f"{commit.COMMIT}/journal.json": ""})
    assert read_model(Path(shutil.copy(SAMPLE, tmp_path))).graph.node
