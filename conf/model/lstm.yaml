_target_: balanced.models.lstm.LSTM
vocab: from_data
width: 128
layers: 1
dropout: 0.0
tied: false
