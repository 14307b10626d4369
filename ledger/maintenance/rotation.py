"""Signing key generations. All are derived from the secret, so every earlier key can be recomputed."""

from ledger.changes import Event
from ledger.keys import Keys, Signer
from ledger.storage import tables
from ledger.storage.store import Session
from ledger.storage.transaction import Transaction


def list_signers(session: Session, keys: Keys) -> list[Signer]:
    """Return the signer of every generation, newest first."""
    return [keys.get_signer(generation) for generation in range(tables.get_key_generation(session), -1, -1)]


def rotate(transaction: Transaction, keys: Keys) -> int:
    """Increment the key generation, which each process reads at its next start."""
    generation = tables.get_key_generation(transaction) + 1
    query = "INSERT INTO meta VALUES ('key-generation', ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
    transaction.execute(query, [str(generation)])
    transaction.apply(
        Event("key/rotated", {"generation": generation, "publicKey": keys.get_signer(generation).public_key})
    )
    return generation
