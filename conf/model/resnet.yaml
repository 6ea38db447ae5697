_target_: balanced.models.resnet.ResNet
shape: from_data
classes: from_data
width: 64
stages: 4
