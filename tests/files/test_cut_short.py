"""The commands, the cache and child processes, when something goes wrong around them."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
import pytest

import boxforge
from boxforge.artifact.folder import Folder
from boxforge.engine import builder_process
from boxforge.errors import BoxforgeError, InputError, MissingCapabilityError, NoSpaceError
from boxforge.native import cache
from tests.files.test_whole_outputs import fill
from tests.support.builder_double import Double, pretend_machine
from tests.support.models import command
from tests.support.paths import ROOT, SAMPLE

BOXFORGE = [sys.executable, "-m", "boxforge"]


def snapshot(folder):
    return {one: one.read_bytes() for one in folder.rglob("*") if one.is_file()}


def assert_is_whole(folder):
    manifest = (opened := Folder.open(folder)).manifest
    assert all(map(opened.is_as_recorded, manifest.files))
    assert snapshot(folder).keys() == {folder / n for n in (*manifest.files, "manifest.json")}


@pytest.fixture(scope="module")
def image(scenes):
    return min(scenes.iterdir())


@pytest.fixture(scope="module")
def bundle(image, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        pretend_machine(patch)
        folder = tmp_path_factory.mktemp("bundle")
        boxforge.convert(SAMPLE, image, folder, precision="fp32", target="orin")
    return folder


@pytest.mark.parametrize(
    "line",
    [
        "convert model.onnx --images images -o .",
        "convert model.onnx --images images -o hard",
        "convert model.onnx --images images -o out --timing-cache images/a.png",
        "convert model.onnx --images images -o out --labels labels --timing-cache labels/a.txt",
        "rewrite model.onnx -o soft/model.onnx",
        "rewrite model.onnx --preprocess fed.toml -o fed.toml",
        "rewrite model.onnx --ops op -o op/kernel.cu",
        "calibrate model.onnx --images images --preprocess fed.toml --mean 0 -o fed.toml",
        "verify model.onnx model.onnx --images images --preprocess fed.toml --html fed.toml",
        "verify model.onnx model.onnx --images images --labels data.yaml --json labels/a.txt",
        "verify model.onnx --images images --ops op --save-results op/op.py",
        "detect model.onnx images --ops op -o op/op.py",
        "bench model.onnx --preprocess fed.toml --json fed.toml",
        "build-plugin --ops op -o op/kernel.cu",
        pytest.param("build bundle --timing-cache bundle/reference.zip", marks=pytest.mark.slow),
    ],
)
def test_an_input_is_never_overwritten(line, image, request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Double(monkeypatch, None)
    texts = {"fed.toml": "size = 256", "labels/a.txt": "", "data.yaml": "val: images\nnames: [a]"}
    fill(tmp_path, texts | {"images/a.png": "", "hard/notes": ""})
    shutil.copy(image, "images/a.png")
    os.link(shutil.copy(SAMPLE, "model.onnx"), "hard/model.onnx")
    Path("soft").symlink_to(".")
    shutil.copytree(ROOT / "examples/clamp_scale", "op")
    if "bundle" in line:
        shutil.copytree(request.getfixturevalue("bundle"), "bundle")
    before = snapshot(tmp_path)
    status, _, error = command(capsys, *line.split())
    assert (status, "is an input" in error) == (2, True), error
    assert snapshot(tmp_path) == before


def test_external_data_of_a_subgraph_is_an_input_too(tmp_path):
    model = onnx.load(SAMPLE)
    branch = model.graph.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
    branch.initializer.add(data_location="EXTERNAL").external_data.add(
        key="location", value="inner.bin"
    )
    onnx.save(model, tmp_path / "model.onnx")
    assert tmp_path / "inner.bin" in boxforge.models.model_files(tmp_path / "model.onnx")


@pytest.mark.slow
def test_a_run_heeds_what_another_wrote_meanwhile(image, bundle, tmp_path, monkeypatch):
    def other_run(*_):
        shutil.copytree(bundle, tmp_path, dirs_exist_ok=True)

    pretend_machine(monkeypatch)
    boxforge.convert(SAMPLE, image, tmp_path, precision="fp32", progress=other_run)
    assert_is_whole(tmp_path)
    assert not (tmp_path / "build.sh").exists()

    Double(monkeypatch, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="another run wrote"):
        boxforge.build(tmp_path, image, target="local", progress=other_run)
    assert_is_whole(tmp_path)


@pytest.mark.slow
def test_a_reader_puts_back_the_files_of_a_killed_run(bundle, tmp_path):
    journal = '{"format": 1, "inode": 0, "changes": [["%s", true, null]]}'
    folder = shutil.copytree(bundle, tmp_path / "out")
    for name, read in [
        ("manifest.json", lambda: Folder.open(folder)),
        ("model.onnx", lambda: boxforge.models.read_model(folder / "model.onnx")),
    ]:
        record = fill(folder / ".boxforge-commit", {"journal.json": journal % name})
        (record / "old").mkdir()
        (folder / name).replace(record / "old" / name)
        assert read()
        assert_is_whole(folder)


def built(builds):
    def build(folder):
        builds.append(folder)
        (folder / "lib.so").write_text("whole")

    return cache.cached_build("lib.so", (), build)


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path))
    library = built(builds := [])
    assert built(builds) == library and len(builds) == 1
    library.write_text("who")
    assert built(builds).read_text() == "whole" and len(builds) == 2


def test_without_a_cache_a_private_temporary_one_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXFORGE_CACHE", str(fill(tmp_path, {"file": ""}) / "file/cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    library = built(builds := [])
    assert built(builds) == library and len(builds) == 1
    library.parents[1].chmod(0o777)
    with pytest.raises(MissingCapabilityError, match="BOXFORGE_CACHE"):
        built(builds)


@pytest.mark.parametrize(
    ("script", "error", "words"),
    [
        ("kill -SEGV $$", BoxforgeError, "Segmentation fault"),
        ("echo '{\"vers' > reply.json; kill -ABRT $$", BoxforgeError, "Aborted"),
        ("echo No space left on device; exit 1", NoSpaceError, "cannot write the engine"),
    ],
)
def test_how_the_builder_died_is_told(script, error, words, tmp_path, monkeypatch):
    (fill(tmp_path, {"builder": f"#!/bin/sh\nulimit -c 0\n{script}"}) / "builder").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "builder"))
    with pytest.raises(error, match=words):
        builder_process.run_builder({}, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_compiler_outlives_us(number):
    """The pipe ends when the last process that holds it has gone, a grandchild too."""
    script = (
        "import signal, time; signal.signal(2, signal.default_int_handler)\n"
        "from boxforge._util.processes import supervised\n"
        "with supervised(['sh', '-c', 'sleep 60 & echo child; wait']):\n"
        "    print('parent', flush=True); time.sleep(60)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as run:
        assert run.stdout.readline() and run.stdout.readline()
        run.send_signal(number)
        assert select.select([run.stdout], [], [], 20)[0] and not run.stdout.read()


@contextlib.contextmanager
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as stream:
        yield stream


def test_a_closed_pipe_is_no_failed_check(image, tmp_path, capsys):
    for output, expected in [(tmp_path / "found.json", 0), ("-", 141)]:
        with closed_pipe() as stream, contextlib.redirect_stdout(stream):
            status, _, error = command(capsys, "detect", SAMPLE, image, "-o", output)
        assert (status, "error" in error) == (expected, False)


def converting(image, folder, *flags):
    arguments = ["convert", SAMPLE, "--images", image, "-o", folder, *flags]
    return [*BOXFORGE, *map(str, arguments)]


@pytest.mark.slow
def test_two_real_runs_at_once(image, tmp_path):
    flags = [("--target", "orin"), ("--target", "t4", "--precision", "fp32")]
    runs = [subprocess.Popen(converting(image, tmp_path / "out", *one)) for one in flags]
    assert [run.wait() for run in runs] == [0, 0]
    assert_is_whole(tmp_path / "out")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_real_run_that_is_stopped(number, image, bundle, tmp_path):
    before = snapshot(shutil.copytree(bundle, tmp_path, dirs_exist_ok=True))
    with subprocess.Popen(converting(image, tmp_path, "--target", "t4")) as run:
        while run.poll() is None and not list(tmp_path.glob(".boxforge-*/new")):
            time.sleep(0.005)
        run.send_signal(number)
    if number == signal.SIGKILL:
        boxforge.files.writing.write_atomically(
            tmp_path / "build.sh", before[tmp_path / "build.sh"]
        )
    assert run.returncode and snapshot(tmp_path) == before


@pytest.mark.slow
def test_a_real_full_disk_and_a_real_read_only_cache(image, bundle, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", "true"]).returncode:
        pytest.skip("this user cannot mount a file system")
    script = """
        mount -t tmpfs -o size=8m none disk && cp -r "$0" disk/out || exit
        export HOME=$PWD/disk TMPDIR=$PWD; unset BOXFORGE_CACHE XDG_CACHE_HOME
        B="import sys; from boxforge.native.cache import cached_build as build
print(build('a', sys.argv[1], lambda folder: (folder / 'a').touch()))"
        "$1" -c "$B" first
        cat /dev/zero > disk/filler 2> /dev/null
        "$@"; echo $?; diff -r "$0" disk/out && echo same
        mount -o remount,ro,bind disk; "$1" -c "$B" first; "$1" -c "$B" second
    """
    (tmp_path / "disk").mkdir()
    line = ["unshare", "-Urm", "sh", "-c", script, bundle]
    line += converting(image, "disk/out", "--target", "t4")
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    first, status, same, again, second = done.stdout.split()
    assert (status, same, again) == ("3", "same", first), done.stderr
    assert "boxforge-cache-" in second
    assert "cannot write disk/out: No space left" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr
