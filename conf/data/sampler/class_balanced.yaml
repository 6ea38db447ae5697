_target_: balanced.data.samplers.ClassBalanced
_partial_: true
field: null # the key or position of a sample's class; null is dataset.targets, or its label, labels or last entry
