"""The RLlib layer: the algorithm, its config and its runners."""

from rllib_mbmpo.mbmpo.mbmpo import MBMPO, MBMPOConfig

__all__ = ["MBMPO", "MBMPOConfig"]
