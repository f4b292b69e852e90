# Overlay: the deep head on DINOv2's ViT-S/14, at 182 pixels. It has no text.
# On a CPU, merging tokens as well gains nothing at this size (docs/encoder.md).
extends: [deep_head.yaml, dinov2_s.yaml]
model:
  encoder: {image_size: 182}
