"""Real steps: in memory, and in files."""
