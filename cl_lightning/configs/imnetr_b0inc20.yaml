# HDSD on ImageNet-R: 10 tasks of 20 classes.
extends: base/imnetr.yaml
data: {base_classes: 0, increment: 20}
