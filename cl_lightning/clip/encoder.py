"""The frozen encoder."""

import hashlib
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal

import numpy as np
import torch
from jsonargparse.typing import PositiveInt
from torch import Tensor
from tqdm import tqdm

from cl_lightning.clip.cache import FeatureCache
from cl_lightning.clip.tower import FEATURES, Tower, build_tower, fastest_dtype
from cl_lightning.clip.weights import ClipWeights
from cl_lightning.errors import InputError
from cl_lightning.files import cache_folder
from cl_lightning.tasks.samples import UNREADABLE, FeatureOrigin, ImageRef, check_each, content_key, refuse_unreadable

CPU = torch.device("cpu")


class ClipEncoder:
    """Encodes images and prompts with any open_clip model, each of them once ever.

    Args:
        model: An open_clip architecture, or a repository: `hf-hub:OWNER/NAME` or `local-dir:FOLDER`.
        pretrained: The name of published weights, or a weights file. A repository brings its own.
        image_size: Resize images to this, in place of the size that the model was trained on.
        precision: With `auto`, the fastest that the hardware has: see docs/encoder.md.
    """

    def __init__(
        self,
        model: str = "ViT-B-16-quickgelu",
        pretrained: str = "openai",
        image_size: PositiveInt | None = None,
        precision: Literal["auto", "float32"] = "auto",
    ) -> None:
        self.weights = ClipWeights(model, pretrained, image_size and int(image_size))
        self.precision = precision
        self._tower: Tower | None = None

    def tower(self, device: torch.device) -> Tower:
        if self._tower is None or self._tower.device != device:
            dtype = fastest_dtype(device) if self.precision == "auto" else torch.float32
            self._tower = build_tower(self.weights.load_visual(), dtype, device)
        return self._tower

    def release(self) -> None:
        """Free the weights' memory. They load again if they are needed."""
        self._tower = None

    def origin(self, prompts: Sequence[str], stored: FeatureOrigin | None = None) -> FeatureOrigin:
        """Name the weights and encode the prompts. Features that are `stored` must come from these weights.

        If they bring the prompts' features along, the weights are not needed.
        """
        if stored:
            self._check_names(stored)
            if stored.texts.keys() >= set(prompts):
                return stored
            if stored.encoder.get("sha256", self.weights.sha256) != self.weights.sha256:
                raise InputError(f"The features in {stored.folder} come from other weights of the same name.")
        texts = dict(zip(prompts, self.encode_texts(prompts) if prompts else (), strict=True))
        return FeatureOrigin(self.weights.names | {"sha256": self.weights.sha256}, texts)

    def _check_names(self, stored: FeatureOrigin) -> None:
        theirs, ours = stored.encoder, self.weights.names
        if keys := [key for key in ("model", "pretrained", "image_size") if theirs.get(key) != ours.get(key)]:
            flags = " ".join(f"--model.encoder.{key} {shlex.quote(theirs.get(key, 'null'))}" for key in keys)
            raise InputError(f"The features in {stored.folder} come from another encoder. To use them, pass {flags}.")

    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the texts' features, not normalised. They are few, so they take float32 on the CPU."""
        cache = FeatureCache(self.weights.fingerprint, "text")
        keys = [hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in texts]
        found = dict(cache.read(keys))
        if missing := [(key, text) for key, text in zip(keys, texts, strict=True) if key not in found]:
            model, tokenize = self.weights.load(), self.weights.tokenizer()
            with cache:
                for start in range(0, len(missing), 16):
                    some_keys, some_texts = zip(*missing[start : start + 16], strict=True)
                    cache.put(some_keys, model.encode_text(tokenize(list(some_texts))))
            found = dict(cache.read(keys))
        return torch.from_numpy(np.stack([found[key] for key in keys]))

    def encode_images(
        self, images: Sequence[ImageRef], device: torch.device = CPU, outputs: Sequence[str] = (FEATURES,)
    ) -> dict[str, Tensor]:
        """Return each of the tower's `outputs` as a float32 matrix on the CPU, one row an image."""
        caches = {name: FeatureCache(self.weights.fingerprint, self.precision, name) for name in outputs}
        keys = [content_key(image) for image in tqdm(images, desc="Reading", unit=" images", delay=3, mininterval=1)]
        rows: dict[bytes, list[int]] = {}
        for row, key in enumerate(keys):
            rows.setdefault(key, []).append(row)
        found: dict[str, np.ndarray] = {}

        def gather(wanted: Collection[bytes]) -> list[bytes]:
            """Copy from the caches, and return the keys that any of them lacks."""
            hits = Counter[bytes]()
            for name, cache in caches.items():
                for key, vector in cache.read(wanted):
                    if name not in found:
                        found[name] = np.empty((len(keys), len(vector)), np.float32)
                    found[name][rows[key]] = vector
                    hits[key] += 1
            return [key for key in wanted if hits[key] < len(caches)]

        if missing := gather(rows):
            if device.type == "cpu" or UNREADABLE in rows:  # an accelerator encodes them about as soon as this ends
                check_each([images[row] for key in missing for row in rows[key]])
            self._fill(caches, {key: images[rows[key][0]] for key in missing}, device)
            if gather(missing):
                raise InputError(f"The feature cache in {cache_folder()} was emptied meanwhile. Start again.")
        return {name: torch.from_numpy(found[name]) for name in outputs}

    def _fill(self, caches: dict[str, FeatureCache], missing: dict[bytes, ImageRef], device: torch.device) -> None:
        keys, faults, tower = list(missing), [], self.tower(device)
        batches = tower.run_over(list(missing.values()), partial(tower, outputs=list(caches)))
        with tqdm(desc="Encoding", total=len(keys), unit=" images", mininterval=1) as bar, ExitStack() as stack:
            stack.callback(batches.close)
            for cache in caches.values():
                stack.enter_context(cache)
            for batch in batches:
                for name, vectors in batch.outputs.items():
                    if not np.isfinite(vectors.cpu().numpy()).all():  # on one thread: the decoders have the cores
                        raise InputError("The encoder's output is not finite. Try --model.encoder.precision float32.")
                    caches[name].put([keys[row] for row in batch.rows], vectors)
                faults += batch.faults
                bar.update(len(batch.rows) + len(batch.faults))
        refuse_unreadable(faults)
