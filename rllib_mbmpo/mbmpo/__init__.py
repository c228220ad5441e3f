"""The RLlib layer."""

from rllib_mbmpo import importing

with importing.quickly():
    from rllib_mbmpo.mbmpo.config import MBMPOConfig
    from rllib_mbmpo.mbmpo.mbmpo import MBMPO

__all__ = ["MBMPO", "MBMPOConfig"]
