"""The deep head's constants. `benchmarks/head_ablation.py` measures what each is worth."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """What the moments cannot tell. Most are priors, which fade as images arrive."""

    # For as long as no class has a second image:
    noise_ratio: float = 2  # of an image's squared distance from its class's mean, to that mean's from the centre
    noise_dimensions: float = 140  # over which that distance is spread, where the classes are too few to tell
    prior_pairs: float = 10  # of classes, that this guess counts as
    # A class's covariance:
    pooled_images: float = 40  # that the common covariance counts as, in each class's own
    drift: float = 0.28  # an image's spread along the way to a similar class, as a share of that way
    similar_classes: int = 2
    # Class names:
    text_images: float = 4  # that the trust in the prompts counts as
    trusted_lead: float = 3  # in logits, of a class's own prompt over the others
    lone_discount: float = 0.8  # of the discriminants' gain beside trusted prompts, if each class has one image
    # The regression:
    gains_images: float = 30  # in the smallest class, at which the gains count half
    decay: float = 3e-3  # of the residual's weights
    few_decay: float = 1  # likewise, over the images a class
    sharpening: float = 0.5  # the power of the factor that calibrates the samples, whose tails are lighter than images'
    softening: float = 0.4  # for the same reason, of the gains where they stand in for the residual beyond `most_axes`
    # Effort:
    principal_axes: int = 200  # that the residual reads beside the discriminants
    most_axes: int = 512  # along which scores vary. With one for every class, time would grow with their square.
    samples: int = 40_000  # in a round
    rounds: int = 8
    steps: int = 10
    rate: float = 0.03
