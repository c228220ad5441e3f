"""The learned model of the env: real data, the ensemble and its fit."""
