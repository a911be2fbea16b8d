"""Arrays cross the pipe unchanged, under any NumPy."""

import io

import numpy as np
import pytest

from normfold.runners.child import channel

ARRAYS = {
    "transposed": np.arange(6, dtype=np.float16).reshape(2, 3).T,
    "read-only": np.frombuffer(bytes(range(8)), np.int32),
    "broadcast": np.broadcast_to(np.float32(2), (1,)),
    "scalar": np.float32(3),
    "empty": np.zeros((0, 3), bool),
    "strings": np.array([["a", "bc"], ["", "d"]], object),
    "one string": np.array("a", object),
    "no strings": np.zeros((0, 3), object),
}


def sent(message):
    pipe = io.BytesIO()
    channel.send(message, pipe)
    return pipe.getvalue()


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_array_arrives_equal_and_writable(array):
    content = sent(array)
    found = channel.receive(io.BytesIO(content))
    assert found.dtype == array.dtype and np.array_equal(found, array) and found.flags.writeable
    assert b"core" not in content  # NumPy 1 and 2 name that module differently.


def test_array_sent_twice_arrives_as_two():
    array = np.ones(3)
    assert not np.shares_memory(*channel.receive(io.BytesIO(sent([array, array]))))
