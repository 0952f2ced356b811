import struct

import pytest
import torch
from flwr.app import ConfigRecord

from fl_lightning.codecs.payload import WireError, read_plain, write_plain
from fl_lightning.wire.messages import from_record, to_record


def test_plain_values_take_four_bytes_and_keep_their_type():
    tensors = {"w": torch.tensor([[1.5, -2.0]]), "count": torch.tensor(7)}
    payload = write_plain(tensors)
    assert payload == {"plain/w": struct.pack("<2f", 1.5, -2), "plain/count": struct.pack("<i", 7)}
    torch.testing.assert_close(read_plain(payload, tensors), tensors, rtol=0, atol=0)


def test_a_missing_part_is_named():
    with pytest.raises(WireError, match="plain/w"):
        read_plain({}, {"w": torch.zeros(1)})


def test_nothing_can_ride_beside_the_payload_uncounted():
    record = to_record({"codes": b"ab"})
    assert from_record(record) == {"codes": b"ab"}
    record["extra"] = ConfigRecord({"loss": 1.0})
    with pytest.raises(WireError, match="extra"):
        from_record(record)
