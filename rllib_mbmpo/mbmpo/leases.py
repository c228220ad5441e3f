"""Lets a runner step the plant only while its driver is alive and still wants the steps.

Ray takes many seconds to end the actors of a killed driver, and Tune waits for an iteration to end
after Ctrl-C. So the driver renews a lease several times a second, and each runner checks that lease.
"""

import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import ray

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.env import interrupts

RENEWAL_S = 0.1
TERM_S = 1.5
REVOKED = "revoked"


class Lease:
    """Renews the lease `key` in the background, until it is revoked or a signal comes."""

    def __init__(self, key: str) -> None:
        self.key, self._ending = key, threading.Event()
        ray_hooks.share(key, repr(time.time()))
        self._thread = threading.Thread(target=self._renew, daemon=True)
        self._thread.start()

    def _renew(self) -> None:
        while not self._ending.wait(RENEWAL_S):
            if not ray_hooks.share(
                self.key, REVOKED if interrupts.pending() else repr(time.time())
            ):
                return

    @property
    def is_held(self) -> bool:
        """Whether the lease is still being renewed."""
        return self._thread.is_alive()

    def end(self, revoke: bool) -> None:
        """Stops renewing. With `revoke`, whoever still steps under it is interrupted."""
        self._ending.set()
        self._thread.join()
        ray_hooks.share(self.key, REVOKED if revoke else None)


@contextmanager
def granted() -> Iterator[str]:
    """Holds a lease for the length of one call to the runners, and yields its key."""
    lease, has_returned = Lease(uuid.uuid4().hex), False
    try:
        yield lease.key
        has_returned = True
    finally:
        lease.end(revoke=not has_returned)


_of_experiments: dict[str, Lease] = {}


def experiment_key(experiment: str) -> str:
    """Names the lease that Tune's driver holds for the trials of one experiment."""
    return f"{ray.get_runtime_context().get_job_id()}/{experiment}"


def hold_for(experiment: str) -> None:
    """Takes the lease for an experiment's trials, unless this process holds it already."""
    key = experiment_key(experiment)
    if key not in _of_experiments or not _of_experiments[key].is_held:
        _of_experiments[key] = Lease(key)


def revoke_for(experiment: str) -> None:
    """Interrupts those of the experiment's trials that are still running."""
    if lease := _of_experiments.pop(experiment_key(experiment), None):
        lease.end(revoke=True)


class Permit:
    """A callable that returns at once while all its leases hold, and waits while any has lapsed."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys, self._checked_at = list(keys), -RENEWAL_S
        self._lags = dict.fromkeys(keys, 0.0)  # How far our clock is ahead of each holder's.

    def __call__(self) -> None:
        """Raises KeyboardInterrupt once a lease is revoked, and a signal's exception after one."""
        interrupts.check()
        if time.monotonic() - self._checked_at >= RENEWAL_S:
            for key in self.keys:
                self._await(key)
            self._checked_at = time.monotonic()

    def _await(self, key: str) -> None:
        first = renewal = ray_hooks.shared(key)
        while renewal is not None:
            if renewal == REVOKED:
                raise KeyboardInterrupt
            if renewal != ray_hooks.NO_ANSWER:
                age = time.time() - float(renewal)
                # A renewal that we saw arrive is fresh, whatever the clocks say.
                has_arrived = first not in (renewal, ray_hooks.NO_ANSWER)
                self._lags[key] = age if has_arrived else min(self._lags[key], age)
                if age - self._lags[key] < TERM_S:
                    return
                first = renewal
            time.sleep(RENEWAL_S)
            interrupts.check()
            renewal = ray_hooks.shared(key)
