import pytest
import torch
import toys
from safetensors.torch import load_file

from cl_lightning.callbacks import CentreLoss, GaussianReplay, HardPairs, SparseLoss
from cl_lightning.callbacks.clip.centre_loss import centre_loss
from cl_lightning.callbacks.clip.hard_pairs import hard_pairs, hinge
from cl_lightning.callbacks.clip.sparse_loss import sparse_loss
from cl_lightning.utils.errors import InputError


def test_equation_2_worked_by_hand():
    weight = torch.tensor([[1.0, -2.0], [0.0, 5.0]], requires_grad=True)
    (loss := sparse_loss(weight, 0.5)).backward()
    assert (loss.item(), weight.grad.tolist()) == (4, [[0.5, -0.5], [0, 0.5]])


def test_equation_11_worked_by_hand():
    features, centres = torch.tensor([[3.0, 4.0], [1.0, 0.0], [1.0, 3.0]]), torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    loss = centre_loss(features, torch.tensor([0, 0, 1]), centres, torch.tensor([2, 4]), xi=0.2).mean()
    assert loss.item() == pytest.approx(0.2 / (2 * 3) * (25 / 2 + 1 / 2 + 4 / 4))


def test_equation_12_in_a_real_step(features):
    settings = {"lr": 0, "random_start": True, "data": {"batch_size": 100}}
    module, _ = toys.train(features, SparseLoss(), CentreLoss(), **settings)
    stored = load_file(features / "train.safetensors")
    last = stored["labels"] >= 4
    modulated, logits = module(stored["features"][last])
    by_class = modulated.view(2, 20, -1)
    sparse = 5e-4 * module.fmm.general.abs().sum()
    centre = 0.2 / (2 * 40) * ((by_class - by_class.mean(1, keepdim=True)) ** 2).sum() / 20
    entropy = -logits.log_softmax(1)[range(40), stored["labels"][last]].mean()
    expected = {"sparse": 0.01 * sparse, "centre": 0.1 * centre, "cross_entropy": entropy}
    torch.testing.assert_close(module.losses, expected | {"total": sum(expected.values())}, rtol=1e-4, atol=0)


def test_hard_pairs_join_an_old_class_to_a_near_new_one():
    angles = torch.tensor([0.0, 0.1, 2.0, 0.5, 2.6, 0.0])  # the first two are near, but both old; the last is unseen
    text = torch.stack([angles.cos(), angles.sin()], dim=1)
    assert hard_pairs(text, range(3, 5), 0.55).tolist() == [[0, 3], [1, 3]]


def test_the_hinge_worked_by_hand():
    cosines = torch.tensor([[0.5, 0.1, 0.45], [0.2, 0.9, 0.3], [0.1, 0.0, 0.4]])
    assert hinge(cosines, torch.tensor([[0, 2], [1, 2], [0, 2]]), 0.1).tolist() == pytest.approx([0.05, 0, 0.4])


def test_the_hinge_in_a_real_step(tmp_path):
    root = toys.write_features(tmp_path, classes=4, noise=0)  # so a class's samples are all but its mean
    module, _ = toys.train(root, GaussianReplay(8), HardPairs(distance=2, margin=1.5), lr=0)
    cosines = module(load_file(root / "train.safetensors")["features"][::20])[1] / 100
    expected = [(cosines[old, new] - cosines[old, old] + 1.5).item() for old in (0, 1) for new in (2, 3)]
    assert module.losses["hard_pairs"].item() == pytest.approx(sum(expected) / 4, abs=2e-3)


def test_hard_pairs_need_replay(features):
    with pytest.raises(InputError, match="GaussianReplay"):
        toys.train(features, HardPairs())
