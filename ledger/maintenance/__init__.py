"""Operations on a stored ledger: retention, key rotation, export, revisions, triggers and webhook cursors."""
