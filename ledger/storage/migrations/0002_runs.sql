-- `sealed` columns hold encrypted JSON. The others only find it.

-- A run, the runs that derive from it, and their one budget. `due_at` is set while an effect is queued.
-- `home` names the state directory that holds its files, and `upstream` is a digest.
CREATE TABLE runs (
    position INTEGER PRIMARY KEY,
    root TEXT NOT NULL UNIQUE,
    home TEXT NOT NULL,
    upstream TEXT NOT NULL,
    due_at REAL,
    ended_at REAL,
    sealed BLOB NOT NULL
);
CREATE INDEX runs_due ON runs (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX runs_ended ON runs (ended_at) WHERE ended_at IS NOT NULL;

-- `id` and `request` are digests, and `sealed` is the first answer.
CREATE TABLE run_commands (id TEXT PRIMARY KEY, root TEXT NOT NULL, request TEXT NOT NULL, sealed BLOB NOT NULL);
CREATE INDEX run_commands_by_root ON run_commands (root);

CREATE TABLE run_records (position INTEGER PRIMARY KEY, root TEXT NOT NULL);
CREATE INDEX run_records_by_root ON run_records (root, position);

-- `key` is a digest. A taken trigger keeps only its key, so that it is never stored again.
CREATE TABLE triggers (key TEXT PRIMARY KEY, position INTEGER NOT NULL, stored_at REAL NOT NULL, sealed BLOB);
CREATE INDEX triggers_waiting ON triggers (position) WHERE sealed IS NOT NULL;

-- How far into the records each webhook has been delivered.
CREATE TABLE outbox (receiver TEXT PRIMARY KEY, delivered INTEGER NOT NULL) WITHOUT ROWID;
