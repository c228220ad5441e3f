"""Where 2023 scripts import the ensemble's name from."""

from rllib_mbmpo.legacy import DynamicsEnsembleCustomModel

__all__ = ["DynamicsEnsembleCustomModel"]
