"""How samples, keys and states become bytes and come back.

There are two codecs, and both ends of a connection must use the same one. `ANY_OBJECT` takes
whatever pickle takes. `DATA_ONLY` refuses, on both ends, all but built-in values and containers,
named tuples, arrays and tensors, so that reading cannot run the sender's code. It is for feeds
that span hosts, and for states that are stored in a checkpoint.
"""

from collections.abc import Sequence
from typing import Any

from potluck._samples.decode import Columns, collated
from potluck._samples.encode import Encoded
from potluck._samples.output import Output
from potluck._samples.pickling import Pickling
from potluck._samples.schema import Fields, load_schema
from potluck._support.messages import Piece


class Codec(Pickling):
    """Besides pickling single values, a codec turns samples into a block's columns and back."""

    def encode(self, samples: Sequence[Any], keeps_layout: bool = False) -> Encoded:
        """`keeps_layout` is for a single sample that the training loop gets as it is."""
        return Encoded(samples, self, keeps_layout)

    def samples_of(self, pieces: list[Piece]) -> list[Any]:
        """The samples, as the dataset returned them."""
        readers = [Columns(piece, self) for piece in pieces]
        return [sample for columns in readers for sample in columns.samples(columns.schema)]

    def batch_of(self, pieces: list[Piece], output: Output) -> Any:
        """What default collation makes of the samples."""
        if len(pieces) != 1 or not output.stacks_as_usual():
            return collated(output, self.samples_of(pieces))
        columns = Columns(pieces[0], self)
        return columns.batch(columns.schema, output, list)

    def sample_of(self, pieces: list[Piece], output: Output) -> Any:
        """What `batch_size=None` makes of the one sample."""
        columns = Columns(pieces[0], self)
        return columns.sample(columns.schema, output)

    def class_of(self, pieces: list[Piece]) -> type | None:
        """The class of the samples, if they are containers that were taken apart."""
        schema = load_schema(pieces[0].schema, self)
        return schema.cls if isinstance(schema, Fields) else None


ANY_OBJECT = Codec(allows_objects=True)
DATA_ONLY = Codec(allows_objects=False)
