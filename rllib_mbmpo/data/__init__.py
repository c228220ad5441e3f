"""Real steps: their spaces, the buffer, the history window, seeds and counts."""
