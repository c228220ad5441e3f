"""Makes `python -m rllib_mbmpo` the same as `rllib`."""

from rllib_mbmpo.cli import main

main()
