import argparse
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from safetensors.torch import save_file

from cl_lightning.cli import main
from cl_lightning.utils.errors import InputError
from cl_lightning.vim import Vim, weights
from cl_lightning.vim.systems import observe

TOY = {"width": 8, "depth": 2, "patch_size": 4, "image_size": 8, "states": 4}


def official_layout(width, depth, patch_size, image_size, states, classes=1000):
    """Random weights under the keys and in the shapes of the authors' checkpoints."""
    inner, rank = 2 * width, -(-width // 16)
    shapes = {"cls_token": (1, 1, width), "pos_embed": (1, (image_size // patch_size) ** 2 + 1, width)}
    shapes |= {"patch_embed.proj.weight": (width, 3, patch_size, patch_size), "patch_embed.proj.bias": (width,)}
    shapes |= {"norm_f.weight": (width,), "head.weight": (classes, width), "head.bias": (classes,)}
    for block in range(depth):
        mixer = {"in_proj.weight": (2 * inner, width), "out_proj.weight": (width, inner)}
        for b in ("", "_b"):
            mixer |= {f"A{b}_log": (inner, states), f"D{b}": (inner,), f"x_proj{b}.weight": (rank + 2 * states, inner)}
            mixer |= {f"conv1d{b}.weight": (inner, 1, 4), f"conv1d{b}.bias": (inner,)}
            mixer |= {f"dt_proj{b}.weight": (inner, rank), f"dt_proj{b}.bias": (inner,)}
        shapes |= {f"layers.{block}.mixer.{key}": shape for key, shape in mixer.items()}
        shapes[f"layers.{block}.norm.weight"] = (width,)
    return {key: 0.5 * torch.randn(shape) for key, shape in shapes.items()}


def by_the_paper(w, images):
    """Vim token by token, with the backward direction flipped. Return the logits, and Inf-SSM's a and c."""

    def norm(x, gain):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain

    def direction(x, z, key, b):
        kernel, bias = w[f"{key}.conv1d{b}.weight"], w[f"{key}.conv1d{b}.bias"]
        u = F.silu(F.conv1d(F.pad(x.mT, (3, 0)), kernel, bias, groups=len(bias))).mT
        A, projected = -w[f"{key}.A{b}_log"].exp(), u @ w[f"{key}.x_proj{b}.weight"].T
        dt, B, C = projected.tensor_split([-2 * A.shape[1], -A.shape[1]], dim=-1)
        raw = dt @ w[f"{key}.dt_proj{b}.weight"].T
        delta, h, ys = F.softplus(raw + w[f"{key}.dt_proj{b}.bias"])[..., None], 0, []
        for t in range(x.shape[1]):
            h = (delta[:, t] * A).exp() * h + delta[:, t] * u[:, t, :, None] * B[:, t, None]
            ys.append((h * C[:, t, None]).sum(-1) + w[f"{key}.D{b}"] * u[:, t])
        a, c = (2 / (1 + (-v).exp()) - 1 for v in ((F.softplus(raw)[..., None] * A).exp().mean(2), C))
        return torch.stack(ys, 1) * F.silu(z), a, c

    kernel = w["patch_embed.proj.weight"]
    tokens = F.conv2d(images, kernel, w["patch_embed.proj.bias"], stride=kernel.shape[-1]).flatten(2).mT
    middle, seen = tokens.shape[1] // 2, []
    r = (
        torch.cat([tokens[:, :middle], w["cls_token"].expand(len(images), 1, -1), tokens[:, middle:]], 1)
        + w["pos_embed"]
    )
    for block in range(sum(key.endswith(".norm.weight") for key in w)):
        key = f"layers.{block}.mixer"
        x, z = (norm(r, w[f"layers.{block}.norm.weight"]) @ w[f"{key}.in_proj.weight"].T).chunk(2, -1)
        ahead, back = direction(x, z, key, ""), [v.flip(1) for v in direction(x.flip(1), z.flip(1), key, "_b")]
        r = r + (ahead[0] + back[0]) / 2 @ w[f"{key}.out_proj.weight"].T
        seen += [ahead[1:], back[1:]]
    logits = norm(r, w["norm_f.weight"])[:, middle] @ w["head.weight"].T + w["head.bias"]
    return logits, *(torch.stack(each) for each in zip(*seen, strict=True))


@pytest.mark.parametrize(("width", "count"), [(192, 7_148_008), (384, 25_796_584)])
def test_tiny_and_small_have_the_official_parameters(width, count):
    network, layout = Vim(width=width), official_layout(width, 24, 16, 224, 16)
    assert sum(parameter.numel() for parameter in network.parameters()) == count
    assert {key: x.shape for key, x in network.state_dict().items()} == {key: x.shape for key, x in layout.items()}


@pytest.mark.parametrize("sizes", [TOY, TOY | {"width": 20, "image_size": 12, "states": 5}])
def test_an_official_file_gives_the_papers_outputs_and_gradients(sizes, device):
    stored, images = official_layout(**sizes, classes=7), torch.randn(3, 3, *[sizes["image_size"]] * 2)
    torch.save({"model": stored, "args": argparse.Namespace(lr=0.1), "epoch": 299}, "vim.pth")
    weights.load_weights(network := Vim(7, **sizes), Path("vim.pth"))
    exact = {key: x.double().requires_grad_() for key, x in stored.items()}
    with torch.backends.cudnn.flags(allow_tf32=False):
        output = network.to(device)(images.to(device))
        found, expected = (output.logits, *observe(output.systems)), by_the_paper(exact, images.double())
        for results in (found, expected):
            sum(x.square().sum() for x in results).backward()
    for ours, theirs in [
        *zip(found, expected, strict=True),
        *((x.grad, exact[k].grad) for k, x in network.named_parameters()),
    ]:
        assert (ours.cpu() - theirs).abs().max() < 3e-4 * theirs.abs().max()


def test_a_fresh_network_starts_as_mamba_does():
    mixer = Vim(width=64, depth=4).layers[0].mixer
    steps = F.softplus(mixer.dt_proj_b.bias)
    assert 0.001 <= steps.min() < 0.002 < 0.05 < steps.max() <= 0.1
    torch.testing.assert_close(mixer.A_log.exp(), torch.arange(1.0, 17).expand(128, 16))
    assert mixer.out_proj.weight.abs().max().item() == pytest.approx(128**-0.5 / 2, rel=0.01)


@pytest.mark.parametrize(("old", "new"), [(4, 4), (4, 7), (5, 2), (14, 24)])
def test_resized_positions_keep_the_class_token_and_the_grid(old, new):
    rows = torch.arange(old).repeat_interleave(old).float().tolist()
    rows.insert(old**2 // 2, 999)
    resized = weights.resize_positions(torch.tensor(rows)[None, :, None], new**2)[0, :, 0].tolist()
    assert resized.pop(new**2 // 2) == 999
    centres = (torch.arange(new) + 0.5) * old / new - 0.5
    torch.testing.assert_close(
        torch.tensor(resized).view(new, new), centres[:, None].expand(new, new), atol=0.25, rtol=0
    )


def test_a_run_starts_from_a_file_of_another_image_size_and_is_scored_without_it(run, capsys):
    save_file(stored := official_layout(**TOY | {"image_size": 16}), "vim.safetensors")
    frozen = [f"--model.{rate}=0" for rate in ("lr", "warmup_lr", "min_lr")]
    results = toys.fit_vim(run, "--model.pretrained=vim.safetensors", *frozen)
    kept = stored.keys() - {"pos_embed", "head.weight", "head.bias"}
    assert all(toys.weights_of(run)[f"network.{key}"].equal(stored[key]) for key in kept)
    assert results["provenance"]["weights"].keys() == {"model", "pretrained", "sha256"}
    Path("vim.safetensors").unlink()
    main(["test", str(run)])
    assert (
        f"Last {results['last']:.2f}   AA {results['aa']:.2f}\nLast is {results['last']:.2f} % on 50"
        in capsys.readouterr().out
    )
    with pytest.raises(SystemExit, match="another 'model'"):
        main(["test", str(run), "--model.width=16"])


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (official_layout(**TOY | {"depth": 1}), "it lacks 'layers.1"),
        (official_layout(**TOY | {"depth": 3}), "it also has 'layers.2"),
        (official_layout(**TOY | {"patch_size": 2}), "other shapes of 'patch_embed.proj.weight'"),
        ({"model": toys.Trap()}, "damaged, or holds something other"),
        ([1, 2], "damaged, or holds something other"),
        (b"<html>", "vim.pth"),
        (b"", "vim.pth"),
    ],
)
def test_a_file_that_does_not_suit_is_refused(stored, message):
    path = Path("vim.pth")
    path.write_bytes(stored) if isinstance(stored, bytes) else torch.save(stored, path)
    with pytest.raises(InputError, match=message):
        weights.load_weights(Vim(**TOY), path)
    assert not Path("sprung").exists()


def test_without_its_pretrained_weights_a_run_stops(run, monkeypatch):
    def no_network(*names):
        raise FileNotFoundError(names)

    monkeypatch.setattr(weights, "hf_hub_download", no_network)
    with pytest.raises(SystemExit, match=r"Cannot get.*'hustvl/Vim-tiny-midclstok', 'vim_t_midclstok_76p1acc\.pth'"):
        toys.fit_vim(run, "--model.pretrained=official", "--model.width=192")
    with pytest.raises(SystemExit, match="192 or 384, not 8"):
        toys.fit_vim(run, "--model.pretrained=official")
    assert not run.exists()
