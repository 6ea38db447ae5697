"""The commands, which tie training and reporting together."""
