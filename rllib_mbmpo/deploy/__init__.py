"""A trained policy or model, in use without the trainer."""
