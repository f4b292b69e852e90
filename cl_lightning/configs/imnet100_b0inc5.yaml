# HDSD on ImageNet-100: 20 tasks of 5 classes.
extends: base/imnet100.yaml
data: {base_classes: 0, increment: 5}
