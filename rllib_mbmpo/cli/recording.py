"""Keeps what `rllib evaluate` sees: as a video, a table, or the old command's pickle or shelf."""

import pickle
import shelve
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

from rllib_mbmpo.cli.files import replacing
from rllib_mbmpo.cli.tables import SUFFIXES, write_log
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.env.episodes import Step
from rllib_mbmpo.env.making import Env
from rllib_mbmpo.errors import InputError, require


class Recorder:
    """Opens its files at once, so that a bad path costs no real step.

    Attributes:
        tables: The episodes' transitions, which the caller adds.
    """

    def __init__(
        self,
        stack: ExitStack,
        env: Env,
        video: Path | None,
        out: Path | None,
        save_info: bool,
        use_shelve: bool,
    ) -> None:
        self._is_table = out is not None and out.suffix.lower() in SUFFIXES
        if (save_info or use_shelve) and (out is None or self._is_table):
            raise InputError("--save-info and --use-shelve need --out FILE.pkl.")
        self._env, self._save_info = env, save_info
        self._shelf = stack.enter_context(shelve.open(str(out))) if use_shelve else None
        self._out = stack.enter_context(replacing(out)) if out and not use_shelve else None
        self._video = _open_video(stack, env, video) if video else None
        self._keeps_steps = out is not None and not self._is_table
        self._episodes: list[list[list[Any]]] = []
        self._obs: Any = None
        self.tables: list[Transitions] = []

    def observe(self, step: Step) -> None:
        """Takes in a reset or a step."""
        if self._video is not None:
            frame: Any = self._env.render()
            if frame is None:
                raise InputError("--video needs render() to return a frame, but it returned None.")
            self._video.append_data(frame)
        if not self._keeps_steps:
            return
        step = deepcopy(step)
        if step.action is None:
            self._episodes.append([])
        else:
            row = [self._obs, step.action, step.obs, step.reward, step.terminated, step.truncated]
            self._episodes[-1].append(row + [step.info] * self._save_info)
        self._obs = step.obs

    def save(self) -> None:
        """Writes the steps."""
        if self._shelf is not None:
            self._shelf.update({str(i): episode for i, episode in enumerate(self._episodes)})
            self._shelf["num_episodes"] = len(self._episodes)
        elif self._out and self._is_table:
            write_log(self._out, Transitions.join(self.tables))
        elif self._out:
            self._out.write_bytes(pickle.dumps(self._episodes))


def _open_video(stack: ExitStack, env: Env, path: Path) -> Any:
    fps = env.metadata.get("render_fps") or 30
    formats = {
        ".mp4": {"fps": fps, "macro_block_size": 2},
        ".gif": {"duration": 1000 / fps, "loop": 0},
    }
    if path.suffix.lower() not in formats:
        raise InputError(f"--video must end in .mp4 or .gif, but is {path}.")
    require("imageio_ffmpeg", "video", "--video")
    imageio = require("imageio.v2", "video", "--video")
    file = stack.enter_context(replacing(path))
    return stack.enter_context(imageio.get_writer(file, **formats[path.suffix.lower()]))
