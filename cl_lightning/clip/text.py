"""The text tower."""

from collections.abc import Iterator, Sequence
from typing import Any

import open_clip
from torch import Tensor
from tqdm import tqdm

from cl_lightning.clip.weights import ClipWeights

BATCH = 32


def _without_padding(model: Any, tokens: Tensor) -> Tensor:
    """CLIP reads a text's last token, which sees none after it. So the padding, most of a prompt, can be cut off."""
    if type(model) is not open_clip.CLIP or model.attn_mask is None or model.text_pool_type != "argmax":
        return model.encode_text(tokens)
    length, positions, mask = int(tokens.argmax(1).max()) + 1, model.positional_embedding.data, model.attn_mask
    model.positional_embedding.data, model.attn_mask = positions[:length], mask[:length, :length]
    features = model.encode_text(tokens[:, :length])
    model.positional_embedding.data, model.attn_mask = positions, mask
    return features


def text_features(weights: ClipWeights, texts: Sequence[str]) -> Iterator[tuple[Sequence[str], Tensor]]:
    """Yield the texts in batches, with their features. They are few, so they take float32 on the CPU."""
    model, tokenize = weights.load(), weights.tokenizer()
    with tqdm(desc="Encoding class names", total=len(texts), unit=" names", delay=3, leave=False) as bar:
        for start in range(0, len(texts), BATCH):
            batch = list(texts[start : start + BATCH])
            yield batch, _without_padding(model, tokenize(batch))
            bar.update(len(batch))
