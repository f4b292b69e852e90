# HDSD on ImageNet-R: 20 tasks of 10 classes.
extends: base/imnetr.yaml
data: {base_classes: 0, increment: 10}
