# Your own class folders, on the deep head: pass --data.root.
extends: deep_head.yaml
model:
  encoder:
    class_path: cl_lightning.encoders.Encoder
    init_args: {model: ViT-B-16-quickgelu}
  learn_held_out: true
data: {increment: null}
