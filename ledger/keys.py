"""All keys, derived from one secret.

`cryptography` is imported lazily, so that commands which only read counters start quickly.
"""

import base64
import hashlib
import hmac
import os
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


class Signer:
    """One Ed25519 key. Signatures and the public key are base64."""

    def __init__(self, seed: bytes) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.public_key = base64.b64encode(self._key.public_key().public_bytes_raw()).decode()

    def sign(self, text: str) -> str:
        return base64.b64encode(self._key.sign(text.encode())).decode()

    def export_public_pem(self) -> str:
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        return self._key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


class Keys:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._digest_key = self.derive("digest")

    def derive(self, purpose: str) -> bytes:
        """Return a 32-byte key that reveals neither the secret nor the key of another `purpose`."""
        return hmac.digest(self._secret, b"foregone/" + purpose.encode(), "sha256")

    def compute_digest(self, purpose: str, data: bytes) -> str:
        """Return a keyed digest of 32 hex digits. It does not depend on the signing key's generation."""
        state = hashlib.blake2b(purpose.encode() + b"\0", key=self._digest_key, digest_size=16)
        state.update(data)
        return state.hexdigest()

    def compute_receipt_hmac(self, evidence: bytes) -> str:
        return hmac.digest(self.derive("receipt"), evidence, "sha256").hex()

    def get_signer(self, generation: int) -> Signer:
        """Return the signer of `generation`, which starts at 0 and increments with each rotation."""
        return Signer(self.derive(f"signing/{generation}"))

    @property
    def admin_token(self) -> str:
        return self.derive("admin-token").hex()

    @property
    def fingerprint(self) -> str:
        """Identifies the secret that a store was written with."""
        return self.compute_digest("fingerprint", b"")

    def encrypt(self, digest: str, data: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, digest.encode())

    def decrypt(self, digest: str, ciphertext: bytes) -> bytes | None:
        """Return None if `ciphertext` was altered, or was encrypted for another `digest`."""
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:], digest.encode())
        except InvalidTag, ValueError, TypeError:
            return None

    @cached_property
    def _cipher(self) -> AESGCM:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(self.derive("content"))
