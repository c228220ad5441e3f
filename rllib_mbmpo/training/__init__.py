"""The learned state, and the loop that changes it."""
