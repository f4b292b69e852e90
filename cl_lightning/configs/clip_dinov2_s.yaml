# Overlay: two encoders side by side, CLIP's ViT-B/16 and DINOv2's ViT-S/14. Text comes from the first.
model:
  encoder:
    class_path: cl_lightning.encoders.Concatenation
    init_args:
      encoders:
        - {model: ViT-B-16-quickgelu}
        - {model: vit_small_patch14_dinov2.lvd142m, image_size: 224}
