-- Migrations are written for SQLite. ledger/postgres.py lists the few words that it translates.

CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- `line` is the record. The other columns only find it.
CREATE TABLE records (
    position INTEGER PRIMARY KEY,
    short_id INTEGER NOT NULL,
    event TEXT NOT NULL,
    conversation TEXT,
    plan TEXT,
    line TEXT NOT NULL
);
CREATE INDEX records_by_id ON records (short_id);
CREATE INDEX records_by_event ON records (event, position);
CREATE INDEX records_by_conversation ON records (conversation, position) WHERE conversation IS NOT NULL;
CREATE INDEX records_by_plan ON records (plan, position) WHERE plan IS NOT NULL;

-- `named_seq` is how far a later chain vouches for this one.
CREATE TABLE chains (
    chain TEXT PRIMARY KEY,
    seq INTEGER NOT NULL,
    id TEXT NOT NULL,
    named_seq INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

CREATE TABLE contents (digest TEXT PRIMARY KEY, conversation TEXT, sealed BLOB NOT NULL);
CREATE INDEX contents_by_conversation ON contents (conversation);

CREATE TABLE claims (key TEXT PRIMARY KEY, value TEXT NOT NULL, conversation TEXT) WITHOUT ROWID;
CREATE INDEX claims_by_conversation ON claims (conversation);

CREATE TABLE turns (key TEXT PRIMARY KEY, conversation TEXT NOT NULL, pin TEXT NOT NULL, plan TEXT) WITHOUT ROWID;

CREATE TABLE retention (conversation TEXT PRIMARY KEY, used_at REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX retention_by_age ON retention (used_at);

-- The tables below are projections of the records.

CREATE TABLE conversations (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    started_at TEXT NOT NULL,
    last_at TEXT NOT NULL,
    harness TEXT,
    model TEXT,
    provider TEXT,
    dialect TEXT,
    revision TEXT,
    mode TEXT,
    attempt TEXT,
    calls INTEGER NOT NULL,
    failed_calls INTEGER NOT NULL,
    measured_calls INTEGER NOT NULL,
    answers INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    request_bytes INTEGER NOT NULL,
    added_bytes INTEGER NOT NULL,
    plan_bytes INTEGER NOT NULL,
    plans INTEGER NOT NULL,
    rejected_plans INTEGER NOT NULL,
    substitutions INTEGER NOT NULL,
    certificates INTEGER NOT NULL,
    uncertified INTEGER NOT NULL,
    deferrals INTEGER NOT NULL,
    guards_passed INTEGER NOT NULL,
    guards_failed INTEGER NOT NULL,
    guards_unknown INTEGER NOT NULL
);
CREATE INDEX conversations_by_route ON conversations (harness, model, position);
CREATE INDEX conversations_by_attempt ON conversations (attempt) WHERE attempt IS NOT NULL;

-- `name` is a counter, `mode/NAME` or `deferral/NAME`. An unknown harness is the empty string.
CREATE TABLE tallies (
    harness TEXT NOT NULL,
    model TEXT NOT NULL,
    name TEXT NOT NULL,
    total INTEGER NOT NULL,
    PRIMARY KEY (harness, model, name)
) WITHOUT ROWID;

CREATE TABLE awaiting (position INTEGER PRIMARY KEY, step_id TEXT NOT NULL, conversation TEXT);
CREATE INDEX awaiting_by_step ON awaiting (step_id);
CREATE INDEX awaiting_by_conversation ON awaiting (conversation);
