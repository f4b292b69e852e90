# HDSD on CIFAR-100: 20 tasks of 5 classes.
extends: base/cifar100.yaml
data: {base_classes: 0, increment: 5}
