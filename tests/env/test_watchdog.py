import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rllib_mbmpo.env.interrupts import SimulatorTimeout, Watchdog
from rllib_mbmpo.errors import MBMPOWarning


def test_it_interrupts_and_gives_back_the_users_own_alarm():
    def handler(*_):
        pass

    before = signal.signal(signal.SIGALRM, handler)
    signal.alarm(1000)
    try:
        with pytest.raises(SimulatorTimeout), Watchdog(0.05):
            time.sleep(60)
        assert signal.getsignal(signal.SIGALRM) is handler
    finally:
        left = signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
    assert left > 900


def test_a_time_out_that_cannot_work_is_named():
    with pytest.warns(MBMPOWarning, match="main thread"), ThreadPoolExecutor() as pool:
        pool.submit(Watchdog, 5).result()
