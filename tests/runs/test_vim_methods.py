"""Every bundled Vim method, through the command line."""

import pytest
import torch
import toys

from cl_lightning.cli import main

METHODS = [name.removesuffix(".yaml") for name in toys.VIM_OVERLAYS]


def test_each_method_learns_its_own_weights_and_states_its_exemplars(tmp_path):
    plugged = [[name, "inf_ssm"] for name in METHODS if name != "seq" and "inf_ssm" not in name]
    learnt = {}
    for configs in [[name] for name in METHODS] + plugged:
        results = toys.fit_vim(run := tmp_path / "+".join(configs), configs=configs)
        assert results["provenance"]["exemplars"] == (50 if configs[0] in ("er", "lucir", "xder") else 0)
        weights = torch.cat([x.flatten() for x in toys.weights_of(run).values()])
        assert learnt.setdefault(weights.numpy().tobytes(), configs) == configs
    assert len(learnt) == 17


@pytest.mark.parametrize("method", METHODS)
def test_a_finished_run_is_scored_again(method, run, capsys):
    results = toys.fit_vim(run, configs=[method])
    main(["test", str(run)])
    assert f"Last {results['last']:.2f}   AA {results['aa']:.2f}\n" in capsys.readouterr().out
