"""`make gpu-check`, as far as it runs without a GPU."""

import importlib
import sys
import time
from functools import partial
from pathlib import Path

import processes
import pytest
import toys

BENCHMARKS = toys.ROOT / "benchmarks"


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    return importlib.import_module("gpu_check")


def test_without_a_gpu_it_says_so_in_one_line():
    done = toys.python(BENCHMARKS / "gpu_check.py", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert "sees no CUDA GPU" in done.stderr


def test_a_failing_part_hides_no_other_and_fails_the_check(gpu_check, monkeypatch, capsys):
    def part(name, code, deadline=100, is_test=False):
        return gpu_check.Part(name, [sys.executable, "-c", code], deadline, is_test)

    def check(*stages):
        monkeypatch.setattr(gpu_check, "stages", lambda device, workers: stages)
        with pytest.raises(SystemExit) as exit:
            gpu_check.main(["--device=cpu", "--logs=logs"])
        table = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
        return exit.value.code, [": ".join(cell.strip() for cell in row) for row in table]

    good = part("Good", "print('a note\\nspeed\\t3 ms')")
    assert check([good]) == (0, ["Good: speed: 3 ms"])
    tests = [part("Red", "print('1 failed, 2 passed'); exit(1)", is_test=True)]
    tests.append(part("Idle", "print('3 skipped')", is_test=True))
    crash, hang = part("Crash", "print('size\\t1', flush=True); 1 / 0"), part("Hang", "while True: pass", deadline=0)
    assert check(tests, [crash], [hang], [good]) == (
        1,
        [
            "Red: Tests: 1 failed, 2 passed",
            "Red: **FAILED**: Exit status 1. See logs/red.log",
            "Idle: Tests: 3 skipped",
            "Idle: **FAILED**: It checked nothing. See logs/idle.log",
            "Crash: size: 1",
            "Crash: **FAILED**: ZeroDivisionError: division by zero. See logs/crash.log",
            "Hang: **FAILED**: It ran out of time. See logs/hang.log",
            "Good: speed: 3 ms",
        ],
    )


def test_the_parts_know_the_version_of_a_checkout_that_is_not_installed(gpu_check, monkeypatch):
    monkeypatch.setattr(gpu_check, "is_installed", lambda name: False)
    monkeypatch.setitem(gpu_check.PROJECT, "version", "9.9")
    code = "from importlib.metadata import *; print('all\\t', *(d.version for d in distributions(name='cl-lightning')))"
    ((rows, _),) = gpu_check.run([[gpu_check.Part("A", [sys.executable, "-c", code], 100)]], Path(), time.monotonic())
    assert "9.9" in rows[0][2].split()


@pytest.mark.parametrize(("part", "unit"), [("encoder", "images/s"), ("scan", " ms"), ("vim", " s")])
def test_the_timings_run_on_the_cpu(part, unit, gpu_check):
    script = f"import runpy, sys; sys.argv[1:] = {part!r}, 'cpu'; runpy.run_module('gpu_timings', run_name='__main__')"
    (ended,) = processes.succeed(partial(exec, script, {}))
    assert sum(unit in line.partition("\t")[2] for line in ended.out.splitlines()) >= 2
