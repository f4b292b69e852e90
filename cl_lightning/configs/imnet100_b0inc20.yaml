# HDSD on ImageNet-100: 5 tasks of 20 classes.
extends: base/imnet100.yaml
data: {base_classes: 0, increment: 20}
