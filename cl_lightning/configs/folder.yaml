# Your own class folders, on the deep head and DINOv2's ViT-B/14: pass --data.root.
extends: deep_head.yaml
model:
  encoder:  # This gives way to flags that are meant for another encoder (runs/default_encoder.py).
    class_path: cl_lightning.encoders.Encoder
    init_args: {model: vit_base_patch14_dinov2.lvd142m, image_size: 224}
  learn_held_out: true
data: {increment: null}
