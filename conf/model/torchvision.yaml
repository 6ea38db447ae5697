_target_: balanced.models.vision.classifier
name: resnet18
weights: null # DEFAULT starts from pretrained weights, under a new last layer
shape: from_data
classes: from_data
