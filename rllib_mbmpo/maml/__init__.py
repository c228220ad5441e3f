"""The policy, its critic and the meta-learning that trains them."""
