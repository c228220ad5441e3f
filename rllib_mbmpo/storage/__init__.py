"""Checkpoints, and what is made from them."""
