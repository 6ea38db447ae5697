_target_: balanced.data.samplers.ByLength
_partial_: true
batch_size: ${trainer.batch_size}
window: 50 # batches that are sorted together: more pad less, and are less random
field: null # the key or position to measure; null is dataset.lengths, or a sample's longest field
