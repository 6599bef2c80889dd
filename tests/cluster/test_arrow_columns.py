"""What a stock Flight client makes of samples that vary in shape."""

import fractions
import secrets
import socket

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import flight

from potluck import DataLoader

pytestmark = pytest.mark.slow


def sample(index):
    size = index % 7
    return {
        "index": index,
        "tokens": list(range(size)),
        "corners": [[0.5, float(index)]] * size,
        "boxes": np.full((size, 4), index, "f4"),
        "audio": torch.full((2, size + 1), index, dtype=torch.int16),
        "raw": bytes([index]) * size,
        "name": "é" * size,
    }


def read(samples, batch_size, options=""):
    token = secrets.token_hex(16)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    arguments = {"num_workers": 1, "collate_fn": len, "share": "s", "endpoint": address + options}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POTLUCK_TOKEN", token)
        with DataLoader(samples, batch_size, True, **arguments) as loader:
            next(iter(loader))
            call = flight.FlightCallOptions(
                headers=[(b"authorization", f"Bearer {token}".encode())]
            )
            return flight.connect(f"grpc://{address}").do_get(flight.Ticket("s"), call).read_all()


# In a block of one row every shape looks fixed, and every short list looks like a record.
@pytest.mark.parametrize("batch_size", [1, 16])
def test_ragged_fields_are_list_columns(batch_size):
    table = read(list(map(sample, range(200))), batch_size)
    plain = [
        {name: it.tolist() if hasattr(it, "shape") else it for name, it in sample(index).items()}
        for index in range(200)
    ]
    assert table.sort_by("index").to_pylist() == plain
    assert table.schema.field("boxes").type == pa.large_list(pa.large_list(pa.float32()))
    assert not any(field.metadata for field in table.schema)


def test_what_arrow_cannot_express_is_marked_as_pickled():
    samples = [{"raw": b"", "ratio": fractions.Fraction(1, n)} for n in range(1, 9)]
    schema = read(samples, 4, ",allow_pickle=true").schema
    assert schema.field("ratio").metadata == {b"potluck:encoding": b"pickle"}
    assert not schema.field("raw").metadata
