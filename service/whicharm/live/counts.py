"""An experiment's counts, to and from the fields of its Redis hash."""

import struct
from dataclasses import astuple

import numpy as np

from whicharm.live.calls import Argument
from whicharm.model.counts import Counts
from whicharm.model.experiment import Experiment

_FIELD = struct.Struct(">cHB")  # which count, variant, segment
_LETTERS = (b"T", b"R", b"S", b"Q")  # in the order of Counts


def decode(experiment: Experiment, fields: dict[bytes, bytes]) -> Counts:
    counts = Counts(*np.zeros((len(_LETTERS), *experiment.shape)))
    arrays = dict(zip(_LETTERS, vars(counts).values(), strict=True))
    for field, value in fields.items():
        if field[:1] in arrays:
            letter, variant, segment = _FIELD.unpack(field)
            # After a restore, Redis can know of more variants and segments until it is reloaded.
            if segment < experiment.shape[0] and variant < experiment.shape[1]:
                arrays[letter][segment, variant] = float(value)
    return counts


def encode(counts: Counts) -> list[Argument]:
    words: list[Argument] = ["trials", int(counts.trials.sum())]
    for letter, array in zip(_LETTERS, astuple(counts), strict=True):
        for segment, variant in np.argwhere(array):
            words += [_FIELD.pack(letter, variant, segment), f"{array[segment, variant]:.17g}"]
    return words


def as_fields(reply: list[bytes]) -> dict[bytes, bytes]:
    """A script gives a hash as one flat list."""
    return dict(zip(reply[::2], reply[1::2], strict=True))
