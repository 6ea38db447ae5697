"""Tests of a user's model and loss that leave no trace in them."""
