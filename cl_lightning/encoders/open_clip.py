"""open_clip's models: their weights, with the activation and preprocessing that they were trained with, and text."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import open_clip
import timm
import torch
from open_clip.pretrained import download_pretrained, download_pretrained_from_hf
from open_clip.timm_model import TimmModel
from open_clip.transform import PreprocessCfg, image_transform_v2
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from open_clip.utils import to_2tuple
from torch import Tensor, nn
from torchvision.transforms import Compose
from tqdm import tqdm

from cl_lightning.encoders.backends import Backend
from cl_lightning.encoders.plain import PlainBlock, PlainViT, is_layer_norm, tuned
from cl_lightning.encoders.timm import TimmTower
from cl_lightning.encoders.tower import Preprocessing, Tokens, Tower
from cl_lightning.encoders.weights import Weights, families, quiet
from cl_lightning.utils.errors import InputError, blame, suggest

PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")
NO_TEXT = {"layers": 1, "width": 1, "heads": 1, "vocab_size": 1, "context_length": 1}  # open_clip insists on some
PREFERRED_FILE = "open_clip_model.safetensors"  # which open_clip loads of a folder that has several
POOLINGS = {"tok": lambda x: x[:, 0], "avg": lambda x: x[:, 1:].mean(1), "avg_all": lambda x: x.mean(1)}
TEXT_BATCH = 32


def plain_vit(vit: Any) -> PlainViT | None:
    """Describe the image tower for the tuned path, if that can run it exactly."""
    if type(vit) is not VisionTransformer or vit.attn_pool is not None or vit.pool_type not in POOLINGS:
        return None
    blocks = []
    for block in vit.transformer.resblocks:
        if type(block) is not ResidualAttentionBlock:
            return None
        attention, mlp = block.attn, block.mlp
        qkv = attention.in_proj_weight, attention.in_proj_bias
        mix, widen, narrow = ((x.weight, x.bias) for x in (attention.out_proj, mlp.c_fc, mlp.c_proj))
        norms, scales = (block.ln_1, block.ln_2), (block.ls_1, block.ls_2)
        blocks.append(PlainBlock(norms, scales, attention.num_heads, qkv, mix, widen, mlp.gelu, narrow))

    def pool(x: Tensor) -> Tensor:
        reduce = POOLINGS[vit.pool_type]
        return vit.ln_post(reduce(x)) if vit.final_ln_after_pool else reduce(vit.ln_post(x))

    plain = PlainViT(
        patches=vit.conv1,
        prefix=[vit.class_embedding],
        has_class_token=True,
        positions=vit.positional_embedding,
        pre_norm=vit.ln_pre,
        blocks=blocks,
        pool=vit.ln_post if vit.pool_type == "tok" and is_layer_norm(vit.ln_post) else pool,
        projection=vit.proj,
    )
    return plain if plain.is_supported() else None


class ClipTower(Tower):
    """One of open_clip's own ViTs or ResNets, as open_clip runs it."""

    def has_patches(self) -> bool:
        return isinstance(self.network, VisionTransformer)

    def features(self, images: Tensor) -> Tensor:
        found = self.network(images)
        return found[0] if isinstance(found, tuple) else found

    def intermediates(self, images: Tensor, indices: list[int] | None) -> tuple[Tensor, list[Tokens]]:
        found = self.network.forward_intermediates(images, indices, output_extra_tokens=True)
        tokens = [Tokens(grid.permute(0, 2, 3, 1)) for grid in found["image_intermediates"]]
        if prefixes := found.get("image_intermediates_prefix"):
            tokens = [Tokens(each.grid, prefix[:, 0]) for each, prefix in zip(tokens, prefixes, strict=True)]
        return found["image_features"], tokens


class ClipTimmTower(TimmTower):
    """A trunk of timm under open_clip's projection, as in SigLIP and the ConvNeXt CLIPs."""

    @property
    def trunk(self) -> Any:
        return self.network.trunk

    def features(self, images: Tensor) -> Tensor:
        return self.network.head(self.trunk(images))

    def intermediates(self, images: Tensor, indices: list[int] | None) -> tuple[Tensor, list[Tokens]]:
        pooled, tokens = super().intermediates(images, indices)
        return self.network.head(pooled), tokens


class ClipWeights(Weights):
    """Without `pretrained`, these are OpenAI's weights."""

    has_text = True
    config_file = "open_clip_config.json"

    def __str__(self) -> str:
        return self.model if self.is_repository else f"{self.model} ({self._tag})"

    @classmethod
    def models(cls) -> list[str]:
        return open_clip.list_models()

    def is_known(self) -> bool:
        """A few names, such as convnext_base, are timm's too. OpenAI published none of them."""
        return self._architecture in self.models() and (self.pretrained is not None or not timm.is_model(self.model))

    @property
    def _tag(self) -> str:
        return self.pretrained or "openai"

    @property
    def _architecture(self) -> str:
        return self.model if self.is_repository else self.model.replace("/", "-").removesuffix("-quickgelu")

    @property
    def _published(self) -> dict[str, Any]:
        return open_clip.get_pretrained_cfg(self._architecture, self._tag)

    @property
    def _quick_gelu(self) -> bool:
        """Published weights have their activation on record. For a file, the model's name gives it."""
        return self._published.get("quick_gelu", False) if self._published else self.model.endswith("-quickgelu")

    @cached_property
    def _recipe(self) -> dict[str, Any]:
        """open_clip's record of how the weights were trained, and where they are."""
        if self.is_repository:
            return {}
        if self._architecture not in self.models():
            models = [model for family in families() for model in family.models()]
            raise InputError(f"There is no encoder model {self.model!r}.{suggest(self.model, models)}")
        if self._published:
            return self._published
        tags = open_clip.list_pretrained_tags_by_model(self._architecture)
        if not Path(self._tag).is_file():
            raise InputError(
                f"{self._tag!r} is neither a file nor published weights of {self.model} ({', '.join(tags)})."
            )
        # A file says nothing of its training. The first published weights with its activation give the preprocessing.
        quick = self._quick_gelu
        recipes = (open_clip.get_pretrained_cfg(self._architecture, tag) for tag in tags)
        alike: dict[str, Any] = next((recipe for recipe in recipes if recipe.get("quick_gelu", False) == quick), {})
        return alike | {"quick_gelu": quick, "file": self._tag}

    def canonical_names(self) -> tuple[str, str]:
        """A file keeps its activation by the model's name."""
        return f"{self._architecture}-quickgelu" if self._quick_gelu else self._architecture, self._tag

    def find_files(self) -> list[Path]:
        scheme, _, place = self.model.partition(":")
        if scheme == "local-dir":
            return sorted(path for path in Path(place).iterdir() if path.is_file())
        if scheme == "hf-hub":
            return [Path(download_pretrained_from_hf(place, name)) for name in (None, self.config_file)]
        return [Path(download_pretrained(self._recipe))]

    @property
    def _options(self) -> dict[str, Any]:
        return {
            "force_quick_gelu": self._recipe.get("quick_gelu", False),
            "force_preprocess_cfg": {key: self._recipe[key] for key in PREPROCESSING if key in self._recipe},
            "force_image_size": self.image_size,
        }

    @cached_property
    def fingerprint(self) -> str:
        """All that decides the features: weights, architecture, activation and preprocessing, but no path."""
        architecture = None if self.is_repository else open_clip.get_model_config(self._architecture)
        return json.dumps([self.sha256, architecture, self._options], sort_keys=True)

    def load(self) -> Any:
        """Build the model in float32 on the CPU. open_clip reads tensors only, and runs no code from the file."""
        file = None if self.is_repository else str(self.files[0])
        with self.loading():
            model = open_clip.create_model(self._architecture, file, require_pretrained=True, **self._options)
        return model.float().eval().requires_grad_(False)

    def load_visual(self) -> Any:
        """Load the image tower, without building the text tower where open_clip allows that."""
        is_folder = self.model.startswith("local-dir:")
        if not (file := self.repository_file(PREFERRED_FILE) if is_folder else self.files[0]):
            return self.load().visual
        with self.loading(), quiet("open_clip"):
            model = open_clip.create_model(self._architecture, load_weights=False, text_cfg=NO_TEXT, **self._options)
            if isinstance(model.visual, TimmModel) and self.image_size:  # its weights load before it is resized
                return self.load().visual
            weights = open_clip.factory.convert_state_dict(model, open_clip.factory.load_state_dict(str(file)))
            open_clip.model.resize_pos_embed(weights, model)
            own = {key.removeprefix("visual."): value for key, value in weights.items() if key.startswith("visual.")}
            model.visual.load_state_dict(own)
        return model.visual.float().eval().requires_grad_(False)

    def load_tower(self, backend: Backend, device: torch.device) -> Tower:
        visual = self.load_visual()
        config = visual.preprocess_cfg
        crop = Compose(image_transform_v2(PreprocessCfg(**config), is_train=False).transforms[:-2])
        description = {key: config[key] for key in ("size", "interpolation", "resize_mode")}
        preprocessing = Preprocessing(to_2tuple(config["size"]), config["mean"], config["std"], crop, description)
        preprocessing = self.as_asked(preprocessing)
        if not (plain := plain_vit(visual)):
            return (ClipTimmTower if isinstance(visual, TimmModel) else ClipTower)(
                visual, preprocessing, backend, device
            )
        del visual.transformer  # its float32 weights would only take memory
        return tuned(plain, visual, preprocessing, backend, device)

    def final_layers(self) -> tuple[nn.LayerNorm, Tensor]:
        vit = self.load_visual()
        if not plain_vit(vit) or vit.pool_type != "tok" or not is_layer_norm(vit.ln_post):
            return super().final_layers()
        return vit.ln_post, vit.proj.T

    def tokenizer(self) -> Any:
        with blame(f"cannot get the tokenizer of {self.model}", OSError, ImportError):
            return open_clip.get_tokenizer(self._architecture)

    def text_features(self, texts: Sequence[str]) -> Iterator[tuple[Sequence[str], Tensor]]:
        """Texts are few, so they take float32 on the CPU."""
        model, tokenize = self.load(), self.tokenizer()
        with tqdm(desc="Encoding class names", total=len(texts), unit=" names", delay=3, leave=False) as bar:
            for start in range(0, len(texts), TEXT_BATCH):
                batch = list(texts[start : start + TEXT_BATCH])
                yield batch, _without_padding(model, tokenize(batch))
                bar.update(len(batch))


def _without_padding(model: Any, tokens: Tensor) -> Tensor:
    """CLIP reads a text's last token, which sees none after it. So the padding, most of a prompt, can be cut off."""
    if type(model) is not open_clip.CLIP or model.attn_mask is None or model.text_pool_type != "argmax":
        return model.encode_text(tokens)
    length, positions, mask = int(tokens.argmax(1).max()) + 1, model.positional_embedding.data, model.attn_mask
    model.positional_embedding.data, model.attn_mask = positions[:length], mask[:length, :length]
    features = model.encode_text(tokens[:, :length])
    model.positional_embedding.data, model.attn_mask = positions, mask
    return features
