"""The learned dynamics: the ensemble, its fit and calibration, and rollouts."""
