"""Key agreement, encryption and a random stream from `cryptography`, and Shamir's secret sharing.

Every secret is a seed of 128 bits from the operating system, the strength of X25519 itself.
"""

import math
import secrets
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SEED_BYTES, KEY_BYTES, TAG_BYTES = 16, 32, 16
_PRIME = 2**128 - 159
"""The largest below 2^128. Seeds and their shares are elements of its field."""


def new_seed() -> bytes:
    return secrets.randbelow(_PRIME).to_bytes(SEED_BYTES)


def _derived(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, None, b"fl-lightning " + purpose).derive(secret)


class KeyPair:
    """The X25519 keys that a seed stands for."""

    def __init__(self, seed: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(_derived(seed, b"key pair"))
        self.public = self._private.public_key().public_bytes_raw()

    def agreed(self, peer: bytes) -> bytes:
        """Return the secret that only this pair's owner and that of a public key can work out."""
        return self._private.exchange(X25519PublicKey.from_public_bytes(peer))

    # A pair sends each peer one message. So each AES key is used once, and the nonce may be fixed.

    def encrypt(self, peer: bytes, text: bytes) -> bytes:
        key = _derived(self.agreed(peer), b"message" + self.public + peer)
        return AESGCM(key).encrypt(bytes(12), text, None)

    def decrypt(self, peer: bytes, data: bytes) -> bytes:
        """Raises InvalidTag unless that peer has encrypted this for this pair."""
        key = _derived(self.agreed(peer), b"message" + peer + self.public)
        return AESGCM(key).decrypt(bytes(12), data, None)


class Stream:
    """Random words that cannot be predicted without the secret: AES-256 in counter mode."""

    def __init__(self, secret: bytes) -> None:
        cipher = Cipher(algorithms.AES(_derived(secret, b"stream")), modes.CTR(bytes(16)))
        self._encryptor = cipher.encryptor()

    def words(self, count: int, dtype: np.dtype) -> np.ndarray:
        data = self._encryptor.update(bytes(count * dtype.itemsize))
        return np.frombuffer(data, dtype.newbyteorder("<"))

    def uniform(self, count: int) -> np.ndarray:
        """Return float64 values strictly between 0 and 1."""
        return np.asarray(((self.words(count, np.dtype("u8")) >> 12) + 0.5) * 2.0**-52)


def split(seed: bytes, holders: Iterable[int], threshold: int) -> dict[int, bytes]:
    """Return a share for each holder, numbered from 0. Fewer than `threshold` reveal nothing."""
    coefficients = [
        *(secrets.randbelow(_PRIME) for _ in range(threshold - 1)),
        int.from_bytes(seed),
    ]
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = (value * (holder + 1) + coefficient) % _PRIME
        shares[holder] = value.to_bytes(SEED_BYTES)
    return shares


def combine(holders: Sequence[int], seeds_shares: Iterable[Sequence[bytes]]) -> list[bytes]:
    """Undo `split` for several seeds, each given as the shares of these holders."""
    factors = []
    for holder in holders:
        others = [other for other in holders if other != holder]
        above, below = math.prod(k + 1 for k in others), math.prod(k - holder for k in others)
        factors.append(above * pow(below, -1, _PRIME) % _PRIME)
    sums = (
        sum(factor * int.from_bytes(share) for factor, share in zip(factors, shares, strict=True))
        for shares in seeds_shares
    )
    return [(total % _PRIME).to_bytes(SEED_BYTES) for total in sums]
