"""The garbage collector around a quick import."""

import subprocess
import sys

SCRIPT = """
import gc
from rllib_mbmpo.importing import quickly

with quickly():
    made = []
assert gc.isenabled() and not gc.get_freeze_count()
assert any(found is made for found in gc.get_objects(generation=2))

gc.freeze()
with quickly():
    pass
assert gc.get_freeze_count()
"""


def test_what_is_imported_ages_at_once_and_a_users_freeze_stays():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
