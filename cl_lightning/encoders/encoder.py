"""The frozen encoder."""

import hashlib
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import cached_property, partial
from typing import Literal

import numpy as np
import torch
from jsonargparse.typing import PositiveInt
from torch import Tensor, nn

from cl_lightning.data.cache import FeatureCache
from cl_lightning.data.framing import Framing, described
from cl_lightning.encoders import packed
from cl_lightning.encoders.backends import Backend, exact_backend, has_int8
from cl_lightning.encoders.int8_check import LEAST_COSINE, int8_cosine
from cl_lightning.encoders.merging import can_halve
from cl_lightning.encoders.table import columns, feature_table
from cl_lightning.encoders.tower import FEATURES, MISFITS, Tower
from cl_lightning.encoders.vit import TunedViT
from cl_lightning.encoders.weights import Weights, find_weights
from cl_lightning.tasks.distributed import Ranks
from cl_lightning.tasks.samples import FeatureOrigin, ImageRef, Layers, content_keys
from cl_lightning.utils.errors import InputError, blame

CPU = torch.device("cpu")
DRAFT_MARGIN = 1.5  # times the input's side, which a reduced JPEG keeps at least
SETTINGS = ("model", "pretrained", "image_size", "normalise", "merge_from")  # that stored features must share
VERSION = 2  # of the encoding. Version 1 has no int8 under `auto`, and decodes every image at its full size.


class Encoder:
    """A frozen model of open_clip or timm, which encodes each image and prompt once and caches the result.

    Args:
        model: A model of open_clip or timm, or a repository of either: `hf-hub:OWNER/NAME` or `local-dir:FOLDER`.
        pretrained: The tag of published weights, or a weights file. By default, it is `openai` for open_clip and the
            name's own tag for timm. A repository brings its own weights.
        image_size: Resize images to this, in place of the size that the model was trained on.
        normalise: With false, pixels lie in [0, 1], in place of the model's own mean and deviation. Most published
            results on ImageNet-21k's weights have that.
        precision: With `auto`, the fastest that the hardware has, which is `int8` where a check of the model passes.
            `16-bit` is the fastest apart from that. See docs/encoder.md.
        merge_from: Halve a ViT's patch tokens in this block, counted from 1, and in every second one after it. An
            earlier block is faster and less accurate. With null, no tokens are merged.
    """

    def __init__(
        self,
        model: str = "ViT-B-16-quickgelu",
        pretrained: str | None = None,
        image_size: PositiveInt | None = None,
        precision: Literal["auto", "int8", "16-bit", "float32"] = "auto",
        normalise: bool = True,
        merge_from: PositiveInt | None = None,
    ) -> None:
        self._given = Weights(model, pretrained or None, image_size and int(image_size), normalise)
        self.precision, self.merge_from = precision, merge_from and int(merge_from)
        self.framing: Framing = "crop"  # which the data or a stored model sets
        self.version = VERSION  # a stored model keeps its own
        self._sha256: str | None = None
        self._tower: Tower | None = None

    def __str__(self) -> str:
        return str(self._given if self._given.is_repository else self.weights)

    @cached_property
    def weights(self) -> Weights:
        """A model that no family knows counts as a CLIP. Its stored features can be used, and loading it fails."""
        from cl_lightning.encoders.open_clip import ClipWeights  # which takes seconds to import

        return find_weights(self._given) or ClipWeights(*astuple(self._given))

    @property
    def has_text(self) -> bool:
        return self.weights.has_text

    @property
    def sha256(self) -> str:
        return self._sha256 or self.weights.sha256

    def expect(self, sha256: str) -> None:
        """Refuse other weights than these. They are read only if the cache does not have them packed."""
        self._sha256 = sha256

    def _check_hash(self, expected: str, found: str) -> None:
        if expected != found:
            raise InputError(f"The model was learnt on other weights than {self} now holds.")

    @property
    def names(self) -> dict[str, str]:
        """The names of the weights. They need no network, which finding a repository's family may."""
        names = (self._given if self._given.is_repository else self.weights).names
        return names | ({"merge_from": str(self.merge_from)} if self.merge_from else {})

    def backend(self, device: torch.device) -> Backend:
        if self.precision == "float32":
            return "float32"
        is_auto = self.precision == "auto" and self.version >= 2
        if has_int8(device) and (self.precision == "int8" or (is_auto and self._passes_int8_check)):
            return "int8"
        return exact_backend(device)

    @property
    def _identity(self) -> tuple[str, ...]:
        """What decides a tower, as far as that is known without the weights' library."""
        kind = f"{type(self).__module__}.{type(self).__qualname__}"
        return str(packed.FORMAT_VERSION), kind, self.sha256, repr(astuple(self._given))

    @cached_property
    def _passes_int8_check(self) -> bool:
        """It runs once on a machine, unless the cache cannot be used, as in a container that only predicts."""
        cache = FeatureCache(*self._identity, "int8 check")
        with suppress(InputError):
            for _, cosine in cache.read([b""]):
                return bool(cosine[0] >= LEAST_COSINE)
        self._tower = self._load("int8", CPU)
        found = (
            int8_cosine(self._tower, self._load(exact_backend(CPU), CPU, False)) if self._tower.backend == "int8" else 0
        )
        with suppress(InputError), cache:
            cache.put([b""], np.array([[found]]))
        return found >= LEAST_COSINE

    def _load(self, backend: Backend, device: torch.device, is_kept: bool = True) -> Tower:
        """Packed weights are kept for the CPU, unless they would be a plain copy or a subclass may change them."""
        is_kept = is_kept and device.type == "cpu" and backend != "float32" and type(self) is Encoder
        cache = partial(
            packed.PackedCache, *self._identity, fingerprint=None if self._sha256 else self.weights.fingerprint
        )
        if is_kept and (found := cache(backend).read()):
            return found
        self._check_hash(self.sha256, self.weights.sha256)
        size = f" at {self._given.image_size} pixels" if self._given.image_size else ""
        with blame(f"cannot run {self}{size}", *MISFITS), torch.random.fork_rng(devices=[]):
            tower = self.weights.load_tower(backend, device)
        if type(tower) is TunedViT and tower.packed:
            if is_kept:
                cache(tower.backend).write(tower.packed, tower.preprocessing, self.weights.fingerprint)
            tower.packed = None
        return tower

    def tower(self, device: torch.device) -> Tower:
        backend = self.backend(device)
        if self._tower is None or self._tower.device != device or (self._tower.backend == "int8" != backend):
            self._tower = self._load(backend, device)
        self._tower.framing = self.framing
        self._tower.draft = round(DRAFT_MARGIN * max(self._tower.preprocessing.size)) if self.version >= 2 else 0
        if self.merge_from:
            if not isinstance(self._tower, TunedViT):
                raise InputError(f"Only a plain ViT can merge tokens, and {self} is none. Set merge_from to null.")
            if not 0 < self.merge_from < self._tower.depth:
                raise InputError(
                    f"merge_from must be positive, and less than the {self._tower.depth} blocks of {self}."
                )
            if not can_halve(patches := math.prod(self._tower.grid)):
                raise InputError(f"{self} has {patches} patches, which are too few to merge. Set merge_from to null.")
            self._tower.merge_from = self.merge_from
        return self._tower

    def layers(self, device: torch.device) -> list[Layers]:
        """Return the inner outputs of each encoder side by side. This loads the weights."""
        tower = self.tower(device)
        return [Layers("", tower.depth, tower.kinds)]

    def release(self) -> None:
        """Free the weights' memory. They load again if they are needed."""
        self._tower = None

    def origin(self, prompts: Sequence[str], stored: FeatureOrigin | None = None) -> FeatureOrigin:
        """Name the weights and encode the prompts. Features that are `stored` must come from these weights.

        If they bring the prompts' features along, the weights are not needed.
        """
        if stored:
            self._check_names(stored)
            self.version = min(self.version, stored.version)  # so that the model predicts from features like those
            if stored.texts.keys() >= set(prompts):
                return stored
            self.check_weights(stored)
        texts = dict(zip(prompts, self.encode_texts(prompts) if prompts else (), strict=True))
        return FeatureOrigin(
            self.names | described(self.framing) | {"sha256": self.sha256}, texts, version=self.version
        )

    def check_weights(self, stored: FeatureOrigin) -> None:
        if stored.encoder.get("sha256", self.sha256) != self.sha256:
            raise InputError(f"The features in {stored.folder} come from other weights of the same name.")

    def _check_names(self, stored: FeatureOrigin) -> None:
        theirs, ours = stored.encoder, self.names
        if keys := [key for key in SETTINGS if theirs.get(key) != ours.get(key)]:
            if any(" + " in names.get("model", "") for names in (theirs, ours)):
                theirs_alone, ours_alone = ({key: names.get(key) for key in keys} for names in (theirs, ours))
                raise InputError(
                    f"The features in {stored.folder} come from another encoder: {theirs_alone}, not {ours_alone}. "
                    "To use them, pass the config that they were encoded with."
                )
            flags = " ".join(
                f"--model.encoder.{key} {shlex.quote(theirs.get(key, 'true' if key == 'normalise' else 'null'))}"
                for key in keys
            )
            raise InputError(f"The features in {stored.folder} come from another encoder. To use them, pass {flags}.")

    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the texts' features, not normalised."""
        if not self.has_text:
            raise InputError(f"{self} has no text encoder, so it cannot encode class names. Use a model of open_clip.")
        cache = FeatureCache(self.weights.fingerprint, "text")
        keys = {text: hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in texts}
        found = {key: torch.tensor(vector) for key, vector in cache.read(keys.values())}
        if missing := [text for text, key in keys.items() if key not in found]:
            with cache:
                for batch, vectors in self.weights.text_features(missing):
                    cache.put(its_keys := [keys[text] for text in batch], vectors)
                    found.update(zip(its_keys, vectors, strict=True))
        return torch.stack([found[keys[text]] for text in texts])

    def final_layers(self) -> tuple[nn.LayerNorm, Tensor]:
        """See `Weights.final_layers`."""
        return self.weights.final_layers()

    def encode_images(
        self, images: Sequence[ImageRef], device: torch.device = CPU, outputs: Sequence[str] = (FEATURES,)
    ) -> dict[str, Tensor]:
        """Return each of the tower's `outputs` as a float32 matrix on the CPU, one row an image."""
        table, widths = self.table(images, content_keys(images), outputs, Ranks(device=device))
        return {name: part.contiguous() for name, part in columns(table, widths).items()}

    def caches(self, outputs: Sequence[str], device: torch.device) -> dict[str, FeatureCache]:
        # The 16-bit back ends are so close that they share their entries.
        is_int8 = self.backend(device) == "int8"
        precision = f"int8 {packed.FORMAT_VERSION}" if is_int8 else "float32" if self.precision == "float32" else "auto"
        changes = ("" if self._given.normalise else " raw") + (f" reduced {DRAFT_MARGIN}" if self.version >= 2 else "")
        changes += f" merged from {self.merge_from}" if self.merge_from else ""
        fingerprint = (self._tower and self._tower.fingerprint) or self.weights.fingerprint
        return {name: FeatureCache(fingerprint + changes, precision, self.framing, name) for name in outputs}

    def table(
        self,
        images: Sequence[ImageRef],
        keys: Sequence[bytes],
        outputs: Sequence[str],
        ranks: Ranks,
        are_checked: bool = False,
    ) -> tuple[Tensor, dict[str, int]]:
        """Return the outputs side by side, and their widths. Each rank reads or encodes its share of the rows."""
        ranks.demand_same("weights of the encoder", self.weights.fingerprint)
        caches = self.caches(outputs, ranks.device)
        return feature_table(images, keys, caches, partial(self.tower, ranks.device), ranks, are_checked)
