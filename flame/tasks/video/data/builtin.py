"""The quickstart's clips: a coloured square that crosses a dark frame."""

import functools
from itertools import product

import numpy as np

from flame.errors import UserError
from flame.tasks.video.data.clip import Clip

COLOURS = {"red": (230, 40, 40), "green": (40, 200, 60), "blue": (50, 90, 240)}
DIRECTIONS = ("right", "up", "left", "down")
FRAMES, SIDE, SQUARE = 17, 64, 24
# How far from the frame's edge the square travels, in each split.
TRACKS = {"train": (8, 16, 24, 32), "validation": (20,)}


def builtin_clips(split: str) -> list[Clip]:
    if split not in TRACKS:
        raise UserError(
            f"builtin has no split {split}. Set training.dataset_split to {' or '.join(TRACKS)}."
        )
    clips = []
    for colour, direction, track in product(COLOURS, DIRECTIONS, TRACKS[split]):
        name = f"{colour}-{direction}-{track}.ppm"
        read = functools.partial(_as_file, colour, direction, track)
        caption = f"a {colour} square moves {direction}"
        clips.append(Clip(name, f"builtin/{name}", False, caption, read))
    return clips


def moving_square(colour: str, direction: str, track: int) -> np.ndarray:
    frames = np.full((FRAMES, SIDE, SIDE, 3), 24, dtype=np.uint8)
    for number, frame in enumerate(frames):
        left = number * (SIDE - SQUARE) // (FRAMES - 1)
        frame[track : track + SQUARE, left : left + SQUARE] = COLOURS[colour]
    return np.ascontiguousarray(np.rot90(frames, DIRECTIONS.index(direction), axes=(1, 2)))


def _as_file(colour: str, direction: str, track: int) -> bytes:
    """Raw frames, which FFmpeg reads as a video. An encoder's bytes may differ between calls."""
    header = f"P6\n{SIDE} {SIDE}\n255\n".encode()
    return b"".join(header + frame.tobytes() for frame in moving_square(colour, direction, track))
