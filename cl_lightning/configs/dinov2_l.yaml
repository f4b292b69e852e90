# Overlay: the encoder is DINOv2's ViT-L/14, at 224 pixels. It has no text.
model:
  encoder:
    class_path: cl_lightning.encoders.Encoder
    init_args: {model: vit_large_patch14_dinov2.lvd142m, pretrained: null, image_size: 224, precision: auto, normalise: true, merge_from: null}
