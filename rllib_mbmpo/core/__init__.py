"""What every other part speaks of: spaces, states, steps, seeds and settings."""
