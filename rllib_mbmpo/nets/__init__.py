"""Stacked networks, the scaling of their inputs, and their optimisers."""
