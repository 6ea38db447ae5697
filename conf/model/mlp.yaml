_target_: balanced.models.mlp.MLP
shape: from_data
classes: from_data
width: 128
layers: 2
dropout: 0.0
