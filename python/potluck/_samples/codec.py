"""How samples, keys and states become bytes and come back.

There are two codecs, and both ends of a connection must use the same one. `ANY_OBJECT` takes
whatever pickle takes. `DATA_ONLY` refuses, on both ends, all but built-in values and containers,
named tuples, arrays and tensors, so that reading cannot run the sender's code. It is for feeds
that span hosts, and for states that are stored in a checkpoint.
"""

from collections.abc import Sequence
from typing import Any

from potluck._samples.decode import Columns, collated, reader_of
from potluck._samples.encode import Encoded
from potluck._samples.output import Output
from potluck._samples.pickling import Pickling
from potluck._support.messages import Piece


class Codec(Pickling):
    """Besides pickling single values, a codec turns samples into a block's columns and back."""

    def encode(self, samples: Sequence[Any], keeps_layout: bool = False) -> Encoded:
        """`keeps_layout` is for samples that are not stacked as they are read."""
        return Encoded(samples, self, keeps_layout)

    def samples_of(self, pieces: list[Piece]) -> list[Any]:
        """The samples, as the dataset returned them."""
        return [
            sample
            for piece in pieces
            for sample in reader_of(piece.schema, self).samples(piece.rows, _columns(piece))
        ]

    def batch_of(self, pieces: list[Piece], output: Output) -> Any:
        """What default collation makes of the samples."""
        if len(pieces) != 1 or not output.stacks_as_usual():
            return collated(output, self.samples_of(pieces))
        [piece] = pieces
        return reader_of(piece.schema, self).batch(piece.rows, _columns(piece), output, list)

    def sample_of(self, pieces: list[Piece], output: Output) -> Any:
        """What `batch_size=None` makes of the one sample."""
        return reader_of(pieces[0].schema, self).sample(_columns(pieces[0]), output)


def _columns(piece: Piece) -> Columns:
    return zip(piece.columns, piece.lengths, strict=True)


ANY_OBJECT = Codec(allows_objects=True)
DATA_ONLY = Codec(allows_objects=False)
