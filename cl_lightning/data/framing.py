"""How a picture of any shape becomes a network's input. docs/data.md has the measurements behind the choice."""

from PIL import Image, ImageOps

from cl_lightning.tasks.samples import Framing

MOST_STRETCH = 1.5
PADDING = (123, 117, 104)  # the mean colour of photographs, which normalisation turns into zero


def whole(picture: Image.Image, size: tuple[int, int], most_stretch: float = MOST_STRETCH) -> Image.Image:
    """Fit all of the picture into `size`. Its proportions change by `most_stretch` at most, and the rest is padding."""
    width, height = size
    ratio = picture.width / picture.height * height / width
    inner = round(width * min(1, most_stretch * ratio)) or 1, round(height * min(1, most_stretch / ratio)) or 1
    return ImageOps.pad(picture.resize(inner, Image.Resampling.BICUBIC), size, color=PADDING)


def centre_crop(picture: Image.Image, side: int, share: float, filter: Image.Resampling) -> Image.Image:
    """Resize the shorter side to `side` / `share`, and keep the central square. It rounds as torchvision does."""
    shorter = int(side / share)
    width, height = (int(shorter * length / min(picture.size)) for length in picture.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return picture.resize((width, height), filter).crop((left, top, left + side, top + side))


def described(framing: Framing) -> dict[str, str]:
    """Return its entry among the names of a model's weights. The crop, which they were trained with, has none."""
    return {} if framing == "crop" else {"framing": framing}


def framing_of(names: dict[str, str]) -> Framing:
    if (framing := names.get("framing", "crop")) not in ("whole", "crop"):
        raise ValueError(f"the framing must be whole or crop, not {framing!r}")
    return "whole" if framing == "whole" else "crop"
