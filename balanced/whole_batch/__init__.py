"""Losses over the whole batch: what all strategies share of them."""
