"""Cross-entropy without all the logits, for a model that knows nothing of it.

`heads.py` makes a wide `nn.Linear` return a stand-in (`stand_in.py`), which records what is done to it (`recipe.py`)
until it reaches the loss (`cross_entropy.py`). That takes the layer and the loss some rows at a time (`chunks.py`).
`guard.py` watches meanwhile for writes to the layer's weight.
"""
