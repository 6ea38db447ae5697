_target_: balanced.models.transformer.Transformer
vocab: from_data
context: from_data
width: 128
layers: 2
heads: 2
dropout: 0.0
tied: false
