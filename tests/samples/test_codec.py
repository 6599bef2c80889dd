"""Single values through the codecs, and the bytes that seeds and stored entries depend on."""

import hashlib
import pickle

import numpy as np
import pytest
import torch

from potluck import _native
from potluck._cache import values
from potluck._samples.codec import ANY_OBJECT, DATA_ONLY
from potluck._samples.compare import differences
from potluck.errors import InvalidArgument


class Labelled(torch.Tensor):
    pass


def arrays():
    return [
        np.int64(3),
        np.arange(6, dtype="<f4").reshape(2, 3).T,
        torch.arange(6).view(2, 3).T,
        torch.arange(8.0).bfloat16()[::2],
        torch.tensor([1j]).conj(),
        torch.tensor(True),
        torch.empty(0, 3),
    ]


def through_cache(value):
    return values.decode_copy(values.encode(value))


@pytest.mark.parametrize("copy", [ANY_OBJECT.copied, DATA_ONLY.copied, through_cache])
def test_arrays_and_tensors_come_back_equal(copy):
    assert differences(copy(arrays()), arrays()) == []


@pytest.mark.parametrize("copy", [ANY_OBJECT.copied, through_cache])
def test_a_subclass_keeps_its_attributes_and_layout(copy):
    tensor = torch.arange(6.0).view(2, 3).T.as_subclass(Labelled)
    tensor.spacing = 0.5
    back = copy(tensor)
    assert (type(back), back.spacing, back.stride()) == (Labelled, 0.5, (1, 3))
    assert torch.equal(back, tensor)


def test_a_tensor_can_be_resized_after_it_was_pickled():
    tensor = torch.ones(2)
    ANY_OBJECT.dumps(tensor)
    assert len(tensor.resize_(100)) == 100


def test_the_bytes_of_a_key_never_change():
    """A sample's seed is derived from them."""
    assert hashlib.sha256(ANY_OBJECT.dump_key(arrays())).hexdigest()[:16] == "0263d38717c07363"


def test_only_data_is_written_or_read_by_the_strict_codec():
    with pytest.raises(InvalidArgument, match="allow_pickle"):
        DATA_ONLY.dumps(range(3))
    with pytest.raises(InvalidArgument, match="allow_pickle"):
        DATA_ONLY.loads(pickle.dumps(range(3)))


@pytest.mark.parametrize(
    "data", [b"", b'{"Other":{}}', b'{"Fields":{"children":[' * 100_000], ids=len
)
def test_a_malformed_schema_is_an_error(data):
    with pytest.raises(InvalidArgument, match="malformed"):
        _native.load_schema(data)
