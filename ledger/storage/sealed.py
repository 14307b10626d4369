"""JSON in an encrypted column. The row's label is authenticated, so a value cannot be moved to another row."""

import json
from typing import Any

from ledger.keys import Keys
from ledger.storage.store import StoreUnavailable


def seal(keys: Keys, label: str, value: Any) -> bytes:
    return keys.encrypt(label, json.dumps(value).encode())


def unseal(keys: Keys, label: str, sealed: bytes) -> Any:
    if (data := keys.decrypt(label, sealed)) is None:
        raise StoreUnavailable(f"row {label} is corrupt: it cannot be decrypted")
    return json.loads(data)
