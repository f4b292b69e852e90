"""timm's models, each with the preprocessing that its weights were trained with."""

import inspect
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub.errors import EntryNotFoundError
from timm.data import create_transform, resolve_data_config
from timm.layers import Attention, DropPath, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torchvision.transforms import Compose

from cl_lightning.encoders.backends import Backend
from cl_lightning.encoders.plain import PlainBlock, PlainViT, is_layer_norm, tuned
from cl_lightning.encoders.tower import Preprocessing, Tokens, Tower
from cl_lightning.encoders.weights import LOADING_FAULTS, Weights, hub_file, quiet
from cl_lightning.utils.errors import InputError, blame, some, suggest
from cl_lightning.utils.files import read_text

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")  # in timm's order of preference
RESIZE_MODES = {"center": "shortest", "squash": "squash", "border": "longest"}  # timm's names, and open_clip's
PLAIN = {"", "norm1", "attn", "attn.qkv", "attn.proj", "ls1", "norm2", "mlp", "mlp.fc1", "mlp.act", "mlp.fc2", "ls2"}


def _is_plain(block: Any) -> bool:
    """Whether it is timm's own block, with no further layer such as a norm of queries and keys."""
    if type(block) is not Block or type(block.attn) is not Attention or type(block.mlp) is not Mlp:
        return False
    idle = (nn.Identity, nn.Dropout, DropPath)
    return {name for name, each in block.named_modules() if not isinstance(each, idle)} <= PLAIN


def plain_vit(vit: Any) -> PlainViT | None:
    """Describe the network for the tuned path, if that can run it exactly."""
    if type(vit) is not VisionTransformer or not all(map(_is_plain, vit.blocks)):
        return None
    embed = vit.patch_embed
    if type(embed) is not PatchEmbed or type(embed.norm) is not nn.Identity or embed.dynamic_img_pad:
        return None
    blocks, layers = [], list[Any](vit.blocks)
    for block in layers:
        attention, mlp = block.attn, block.mlp
        qkv, mix, widen, narrow = ((x.weight, x.bias) for x in (attention.qkv, attention.proj, mlp.fc1, mlp.fc2))
        norms, scales = (block.norm1, block.norm2), (block.ls1, block.ls2)
        blocks.append(PlainBlock(norms, scales, attention.num_heads, qkv, mix, widen, mlp.act, narrow))
    if vit.pos_embed is None or not vit.global_pool:
        return None
    last = [norm for norm in (vit.norm, vit.fc_norm) if type(norm) is not nn.Identity]
    is_simple = vit.global_pool == "token" and len(last) == 1 and is_layer_norm(last[0])
    plain = PlainViT(
        patches=embed.proj,
        prefix=[tokens for tokens in (vit.cls_token, vit.reg_token) if tokens is not None],
        has_class_token=vit.cls_token is not None,
        positions=vit.pos_embed[0],
        pre_norm=vit.norm_pre,
        blocks=blocks,
        pool=last[0] if is_simple else lambda x: vit.forward_head(vit.norm(x)),
    )
    return plain if plain.is_supported() else None


class TimmTower(Tower):
    """A network as timm runs it."""

    @property
    def trunk(self) -> Any:
        return self.network

    def has_patches(self) -> bool:
        return "return_prefix_tokens" in inspect.signature(self.trunk.forward_intermediates).parameters

    def intermediates(self, images: Tensor, indices: list[int] | None) -> tuple[Tensor, list[Tokens]]:
        has_class_token = getattr(self.trunk, "cls_token", None) is not None and self.has_patches()
        options = {"return_prefix_tokens": True} if has_class_token else {}
        last, found = self.trunk.forward_intermediates(images, indices=indices, output_fmt="NCHW", **options)
        if has_class_token:
            tokens = [Tokens(grid.permute(0, 2, 3, 1), prefix[:, 0]) for grid, prefix in found]
        else:
            tokens = [Tokens(grid.permute(0, 2, 3, 1)) for grid in found]
        return self.trunk.forward_head(last), tokens


@contextmanager
def _load_results() -> Iterator[list[Any]]:
    """Collect what `load_state_dict` finds missing or unexpected. timm only logs that when it drops a classifier."""
    results: list[Any] = []

    def watch(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        hooks.enter_context(parent.register_load_state_dict_post_hook(lambda _, result: results.append(result)))

    with ExitStack() as hooks, register_module_module_registration_hook(watch):
        yield results


def _check_loaded(network: Any, result: Any) -> None:
    """A file may hold more than the network, such as a classifier or a decoder, but not more within its layers."""
    if result.missing_keys:
        raise ValueError(f"it lacks {some(result.missing_keys, 3)}")
    classifiers = network.pretrained_cfg.get("classifier") or ()
    heads = {name.partition(".")[0] for name in ([classifiers] if isinstance(classifiers, str) else classifiers)}
    layers = {name.partition(".")[0] for name, _ in network.named_parameters()} - heads
    if extra := [key for key in result.unexpected_keys if key.partition(".")[0] in layers]:
        raise ValueError(f"the model has no {some(extra, 3)}")


class TimmWeights(Weights):
    """`model` is ARCHITECTURE or ARCHITECTURE.TAG. A file as `pretrained` keeps that tag's preprocessing."""

    config_file = "config.json"

    @classmethod
    def models(cls) -> list[str]:
        return timm.list_models() + timm.list_pretrained()

    def is_known(self) -> bool:
        return timm.is_model(self.model)

    @cached_property
    def _tags(self) -> list[str]:
        """The architecture's tags, with timm's default first."""
        architecture = timm.models.get_arch_name(self.model)
        default = timm.get_pretrained_cfg(architecture)
        tags = [name.partition(".")[2] for name in timm.models.get_arch_pretrained_cfgs(architecture)]
        return sorted(tags, key=lambda tag: default is None or tag != default.tag)

    @property
    def _file(self) -> str | None:
        return None if self.is_repository or self.pretrained in self._tags else self.pretrained

    @cached_property
    def _name(self) -> str:
        """ARCHITECTURE.TAG, or the architecture alone if it has no tags."""
        architecture, _, tag = self.model.partition(".")
        if tag and tag not in self._tags:
            raise InputError(f"timm has no weights {self.model!r}.{suggest(tag, self._tags)} Its tags: {self._listed}.")
        tag = self.pretrained if self.pretrained and not self._file else tag or next(iter(self._tags), "")
        return f"{architecture}.{tag}" if tag else architecture

    @property
    def _listed(self) -> str:
        return ", ".join(filter(None, self._tags)) or "none"

    def canonical_names(self) -> tuple[str, str]:
        return self._name, self._file or self._name.partition(".")[2]

    @cached_property
    def _recipe(self) -> dict[str, Any]:
        """timm's record of how the weights were trained, and where they are."""
        if not self.is_repository:
            return (timm.get_pretrained_cfg(self._name) or timm.models.PretrainedCfg()).to_dict()
        with blame(f"{self.files[1]} is not a config of timm", *LOADING_FAULTS):
            config = json.loads(read_text(self.files[1]))
            if "architecture" not in config:
                raise ValueError("it names no `architecture`")
            return config.get("pretrained_cfg", config)

    def find_files(self) -> list[Path]:
        if self.is_repository:
            weights, config = self.repository_file(*WEIGHTS_FILES), self.repository_file(self.config_file)
            if not weights or not config:
                raise FileNotFoundError(f"found no {' or '.join(WEIGHTS_FILES)} beside its {self.config_file}")
            return [weights, config]
        if self._file and not Path(self._file).is_file():
            raise InputError(
                f"{self._file!r} is neither a file nor published weights of {self.model} ({self._listed}). "
                "For the name's own weights, pass --model.encoder.pretrained null."
            )
        if self._file:
            return [Path(self._file)]
        if not (repository := self._recipe.get("hf_hub_id")):
            where = f"Download {self._recipe['url']}, and pass it" if self._recipe.get("url") else "Pass a file"
            raise InputError(
                f"timm has no weights of {self._name} on Hugging Face. {where} as --model.encoder.pretrained."
            )
        try:
            return [hub_file(repository, WEIGHTS_FILES[0])]
        except EntryNotFoundError:
            return [hub_file(repository, WEIGHTS_FILES[1])]

    @property
    def fingerprint(self) -> str:
        """A repository's hash covers its config."""
        if self.is_repository:
            return json.dumps([self.sha256, "timm", self.image_size])
        data = resolve_data_config({"img_size": self.image_size}, self._recipe)
        return json.dumps([self.sha256, "timm", self._name.partition(".")[0], data], sort_keys=True)

    def load(self) -> Any:
        """Build the network without its classifier, in float32 on the CPU. timm reads tensors only."""
        options: dict[str, Any] = {"img_size": self.image_size} if self._recipe.get("fixed_input_size") else {}
        if self.is_repository:
            name = f"local-dir:{self.files[0].parent}"
        else:
            name, options["pretrained_cfg_overlay"] = self._name, {"file": str(self.files[0]), "custom_load": False}
        with self.loading(), quiet("timm"), _load_results() as results:
            network = timm.create_model(name, pretrained=True, num_classes=0, **options)
            _check_loaded(network, results[-1])
        return network.float().eval().requires_grad_(False)

    def load_tower(self, backend: Backend, device: torch.device) -> Tower:
        network = self.load()
        preprocessing = self.as_asked(_preprocessing(resolve_data_config({"img_size": self.image_size}, model=network)))
        if not (plain := plain_vit(network)) or network.patch_embed.img_size != preprocessing.size:
            return TimmTower(network, preprocessing, backend, device)
        del network.blocks  # their float32 weights would only take memory
        return tuned(plain, network, preprocessing, backend, device)


def _preprocessing(data: dict[str, Any]) -> Preprocessing:
    size = tuple(data["input_size"][1:])
    crop = Compose(create_transform(**data).transforms[:-2])  # the last two make a tensor and normalise it
    description = {"size": size, "interpolation": data["interpolation"], "crop_pct": data["crop_pct"]}
    description["resize_mode"] = RESIZE_MODES.get(data["crop_mode"], "shortest")
    if data["crop_mode"] == "border":
        description["padding"] = [round(255 * value) for value in data["mean"]]
    return Preprocessing(size, data["mean"], data["std"], crop, description)
