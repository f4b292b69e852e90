"""The choice of the scan's back end. CUDA's order is tried on the CPU, with stand-ins for what needs a GPU."""

import logging
import sys
from pathlib import Path
from subprocess import CalledProcessError
from types import SimpleNamespace

import pytest
import torch
import toys
from scan_checks import SHAPES, check_all, mamba_forgotten

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.runs import folder
from cl_lightning.utils.errors import InputError
from cl_lightning.vim.scan import back_ends, plain

CPU = torch.device("cpu")
OLD_TRANSFORMERS = "raise ImportError(\"cannot import name 'GreedySearchDecoderOnlyOutput'\\nfrom 'transformers'\")"
NO_EXTENSION = "import no_selective_scan_cuda"
NO_KERNEL = "def selective_scan_fn(*_, **__): raise RuntimeError('CUDA error: no kernel image is available')"
WORKING = """
from cl_lightning.vim.scan import plain
def selective_scan_fn(u, delta, A, B, C, D, delta_bias, delta_softplus):
    return plain.scan(u.mT, delta.mT, A, B.mT, C.mT, D, delta_bias, False, delta_softplus).mT
"""


@pytest.fixture
def machine(monkeypatch, tmp_path, caplog):
    """Return a function that installs a mamba-ssm with the given source, and a Triton with the given operations."""

    def install(mamba=None, **triton):
        operations = {"scan": plain.scan, "decay": plain.decay, "conv": plain.conv} | triton
        monkeypatch.setitem(sys.modules, "cl_lightning.vim.scan.cuda", SimpleNamespace(**operations))
        if mamba is None:
            monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=refuse_mamba), *sys.meta_path])
            return
        (package := tmp_path / "mamba_ssm" / "ops").mkdir(parents=True)
        (package.parent / "__init__.py").touch()
        (package / "selective_scan_interface.py").write_text(mamba)
        monkeypatch.syspath_prepend(tmp_path)

    caplog.set_level(logging.INFO, back_ends.log.name)
    monkeypatch.setitem(back_ends.KERNELS, "cpu", back_ends.KERNELS["cuda"])
    with mamba_forgotten():
        yield install


def refuse_mamba(name, *_):
    if name == "mamba_ssm":
        raise ModuleNotFoundError(name=name)


def failed_build(*_):
    raise CalledProcessError(1, ["gcc", "cuda_utils.c"])


def test_a_mamba_ssm_that_works_comes_first(machine, caplog):
    machine(WORKING)
    assert back_ends.choose(CPU).name == "mamba-ssm"
    assert caplog.messages == ["The scan's back end on cpu is mamba-ssm."]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "it is not installed"),
        (OLD_TRANSFORMERS, "ImportError: cannot import name 'GreedySearchDecoderOnlyOutput' from 'transformers'"),
        (NO_EXTENSION, "ModuleNotFoundError: No module named 'no_selective_scan_cuda'"),
        (NO_KERNEL, "RuntimeError: CUDA error: no kernel image is available"),
        (WORKING.replace("return", "return 1.1 *"), "its results are wrong"),
        (WORKING.replace("return", "return float('nan') *"), "its results are wrong"),
        (WORKING.replace("C.mT", "C.mT.detach() + 0 * C.mT"), "its results are wrong"),  # in one gradient alone
    ],
)
def test_triton_replaces_a_mamba_ssm_that_fails_with_one_line(source, reason, machine, caplog):
    machine(source)
    check_all(SHAPES[1], 1, False)
    (record,) = caplog.records
    assert record.message == f"The scan's back end on cpu is triton. Skipped mamba-ssm ({reason})."
    assert record.levelname == ("WARNING" if source else "INFO")


def test_vim_learns_in_plain_pytorch_where_both_fail(machine, caplog, run):
    machine(OLD_TRANSFORMERS, decay=failed_build)
    toys.fit_vim(run)
    (line,) = [message for message in caplog.messages if "back end" in message]
    assert "is plain. Skipped mamba-ssm (ImportError: " in line
    assert line.endswith("Skipped triton (a build failed, and it needs a C compiler and Python.h).")


def test_mamba_ssm_does_without_triton(machine):
    machine(WORKING, scan=failed_build, decay=failed_build)
    assert back_ends.choose(CPU).name == "mamba-ssm"
    check_all((1, 3, 2, 257), 1, False)  # more states than its kernel takes


def test_a_choice_that_cannot_work_is_one_error(machine, run):
    machine(OLD_TRANSFORMERS)
    with pytest.raises(SystemExit, match=r"^cl-lightning: --model.scan asks for mamba-ssm, .*\(ImportError: .*used.$"):
        toys.fit_vim(run, "--model.scan=mamba-ssm")
    assert not run.exists()


def test_the_trial_works_in_any_mode_and_draws_no_random_number(machine):
    machine(WORKING)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert back_ends.choose(CPU).name == "mamba-ssm"
    assert torch.get_rng_state().equal(state)


def test_the_device_has_kernels_that_work(device):
    assert back_ends.choose(device).name != "plain"


def test_the_variable_reaches_every_verb_and_the_flag_overrides_it(run, monkeypatch):
    monkeypatch.setenv("CL_LIGHTNING_SCAN", "triton")
    toys.fit_vim(run, "--model.scan=plain")
    assert back_ends.back_end_for(CPU).name == "plain"
    toys.photograph(0).save("photo.png")
    for command in (["predict", run, "photo.png", "--device=cpu"], ["test", run, "--trainer.accelerator=cpu"]):
        with pytest.raises(SystemExit, match=r"\$CL_LIGHTNING_SCAN asks for triton, .* another kind of device"):
            main([*map(str, command)])
    monkeypatch.setenv("CL_LIGHTNING_SCAN", "fast")
    with pytest.raises(InputError, match="one of mamba-ssm, triton, numba, plain, not 'fast'"):
        cl_lightning.load(run, "cpu").predict("photo.png")
    for name in ("numba", "plain"):
        monkeypatch.setenv("CL_LIGHTNING_SCAN", name)
        cl_lightning.load(run, "cpu").predict("photo.png")
        assert back_ends.back_end_for(CPU).name == name


def test_the_choice_is_no_part_of_a_run(monkeypatch, capsys):
    """So a run resumes with another, `test` and `learn` make their own, and the report has one row."""

    def stop(self, trainer, module):
        save(self, trainer, module)
        if self.results:
            raise InputError("stopped")

    save = folder.RunFolder.on_train_epoch_end
    with monkeypatch.context() as patch:
        patch.setattr(folder.RunFolder, "on_train_epoch_end", stop)
        patch.setattr(folder, "WORK_PER_SAVE", 0)
        with pytest.raises(SystemExit, match="stopped"):
            toys.fit_vim(Path("runs/vim_seed0"), "--model.scan=numba")
    assert torch.load("runs/vim_seed0/last.ckpt")["task"] < 2
    toys.fit_vim(Path("runs/vim_seed0"), "--model.scan=plain")
    more = toys.write_images(Path("more"), ["cat", "dog"], 5)
    for command in (["test", "runs/vim_seed0"], ["learn", "runs/vim_seed0", str(more), "--run_dir=next"]):
        main([*command, "--trainer.accelerator=cpu"])
        assert back_ends.back_end_for(CPU).name == "numba"
    toys.fit_vim(Path("runs/vim_seed1"), "--seed_everything=1")
    capsys.readouterr()
    main(["report", "runs"])
    assert ["±" in line for line in capsys.readouterr().out.splitlines() if "Inf-SSM" in line] == [True]
