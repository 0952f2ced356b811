import pytest


@pytest.fixture
def damaged():
    def variants(data):
        yield from (data[:length] for length in range(len(data)))
        yield from (data + bytes(extra) for extra in range(1, 6))
        for bit in range(8 * len(data)):
            yield (int.from_bytes(data) ^ (1 << bit)).to_bytes(len(data))

    return variants
