"""Decodes chosen frames of an MP4 file, with PyAV."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_traj.read import files

# A seek costs about as much as decoding this many frames.
_FRAMES_WORTH_A_SEEK = 3


def frames_at(file: Path, times: list[float], tolerance: float) -> list[np.ndarray]:
    """Returns the ``[H, W, 3]`` RGB frame at each of ``times``.

    Args:
        file: the MP4 file.
        times: the times in seconds, in ascending order.
        tolerance: half the interval between two frames. A frame must be this close to its time.
    """
    av = files.library("av")
    # Forcing the format keeps a playlist that is named like an MP4 from opening other files.
    with av.open(str(file), format="mp4") as container:
        stream = container.streams.video[0]
        stream.thread_count = 1  # More threads would decode ahead, to frames that are not needed.
        to_rgb = av.video.reformatter.VideoReformatter()
        decoded: Iterator[Any] = iter(())
        frame, images = None, []
        for time in times:
            if frame is not None and time - frame.time < _FRAMES_WORTH_A_SEEK * 2 * tolerance:
                frame = _next_from(decoded, time - tolerance)
            else:
                frame = None
            # A seek can land on a key frame after the wanted one, or next to frames that depend on
            # earlier ones. If the frame is not found, seek further back.
            for start in (time + tolerance, time - 2, 0):
                if frame is not None and abs(frame.time - time) < tolerance:
                    break
                container.seek(max(int(start / stream.time_base), 0), stream=stream)
                decoded = container.decode(stream)
                frame = _next_from(decoded, time - tolerance)
            if frame is None or abs(frame.time - time) >= tolerance:
                raise ValueError(f"It has no frame at {time:.3f} seconds.")
            images.append(to_rgb.reformat(frame, format="rgb24").to_ndarray())
    return images


def _next_from(decoded: Iterator[Any], time: float) -> Any:
    """Decodes up to the first frame after ``time`` and returns it, or None at the video's end."""
    return next((frame for frame in decoded if frame.time > time), None)
