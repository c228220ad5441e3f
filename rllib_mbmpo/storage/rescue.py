"""What happens when an error or a signal ends training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rllib_mbmpo.env import interrupts
from rllib_mbmpo.errors import warn
from rllib_mbmpo.storage.run_journal import RunJournal
from rllib_mbmpo.training.loop import Loop


@contextmanager
def rescuing(
    loop: Loop, journal: RunJournal, save: Callable[[], str], how_to_resume: str | None
) -> Iterator[None]:
    """Saves what would be lost: steps, added data and learning. After a signal it first closes the envs.

    Args:
        loop: The run.
        journal: Knows when it was last saved.
        save: Writes a checkpoint, and returns where.
        how_to_resume: A call that takes that place, as in "Trainer.load"; None if the driver says it.
    """
    with loop.exclusive():
        try:
            with interrupts.deferred():
                yield
        except Exception as error:
            if loop.age > journal.saved_age:
                error.add_note(_saved(save)[1])
            raise
        except (KeyboardInterrupt, SystemExit):
            try:
                loop.runners.release()
                loop.evaluation_runners.release()
            finally:
                if loop.age > journal.saved_age:
                    path, outcome = _saved(save)
                    advice = f"All real steps are saved. To go on: {how_to_resume}({path!r})"
                    if how_to_resume or not path:
                        warn(f"Interrupted. {advice if path else outcome}")
            raise


def _saved(save: Callable[[], str]) -> tuple[str | None, str]:
    try:
        path = save()
    except Exception as error:
        notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        return None, f"Saving the real steps taken so far failed too: {error}.{notes}"
    return path, f"All real steps taken so far are saved in {path}"
