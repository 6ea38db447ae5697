_target_: balanced.models.cnn.CNN
shape: from_data
classes: from_data
width: 16
hidden: 128
dropout: 0.0
