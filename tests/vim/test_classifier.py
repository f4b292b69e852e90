import pytest
import torch
import toys

from cl_lightning.callbacks import Lucir, Snapshot
from cl_lightning.vim.classifier import VimClassifier


@pytest.mark.parametrize("kinds", [(), (Snapshot, Lucir)])
def test_a_restored_network_gives_the_modules_logits_of_the_described_classes(kinds):
    module = toys.train_vim(*(kind() for kind in kinds), epochs=1).eval()
    images, state = torch.randn(5, 3, 8, 8), torch.get_rng_state()
    restored = VimClassifier.restore({"network": module.sizes, "classes": "abcd"}, module.copy_weights())
    assert torch.get_rng_state().equal(state)
    assert not restored.training
    assert restored(images).equal(module(images).logits[:, :4])
