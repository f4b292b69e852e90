# Overlay: the deep head on the most accurate encoder, DINOv2's ViT-L/14. It has no text.
extends: [deep_head.yaml, dinov2_l.yaml]
