"""The ledger as JSON Lines."""

from collections.abc import Iterator

from guards import exact_json
from ledger.keys import Keys
from ledger.queries.plans import iter_content_digests
from ledger.queries.records import iter_records
from ledger.records import encode_canonical
from ledger.storage import tables
from ledger.storage.store import Session

CONTENT_VERSION = "foregone-content/v1"
_MAX_EXPORTED_DIGESTS = 10_000


def export_lines(session: Session, keys: Keys, with_content: bool) -> Iterator[str]:
    """Yield each record's line. With `with_content`, plaintext content precedes the first record that references it."""
    exported: set[str] = set()
    for stored in iter_records(session):
        if with_content and '"plan":' in stored.line:
            if len(exported) > _MAX_EXPORTED_DIGESTS:
                exported.clear()
            payload = exact_json.loads(stored.line)["payload"]
            digests = [digest for digest in iter_content_digests(payload) if digest not in exported]
            exported.update(digests)
            for digest, data in tables.load_contents(session, keys, digests).items():
                identifiers = {"digest": digest, "conversation": payload.get("conversation")}
                yield encode_canonical({"version": CONTENT_VERSION, **identifiers, "text": data.decode()})
        yield stored.line
