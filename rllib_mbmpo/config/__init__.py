"""The settings, their checks, and what the run chooses."""
