# HDSD on ImageNet-100: 10 tasks of 10 classes.
extends: base/imnet100.yaml
data: {base_classes: 0, increment: 10}
