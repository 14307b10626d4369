-- `sealed` columns hold encrypted JSON. `facts` columns hold JSON with only names, counts and digests.

-- A scope (project, harness, model) has a stack of revisions. The newest that is not rolled back is active.
CREATE TABLE revisions (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    parent TEXT NOT NULL,
    project TEXT NOT NULL,
    harness TEXT NOT NULL,
    model TEXT NOT NULL,
    cycle TEXT NOT NULL,
    applied_at TEXT NOT NULL,
    rolled_back_at TEXT,
    sealed BLOB NOT NULL
);
CREATE INDEX revisions_standing ON revisions (project, harness, model, position) WHERE rolled_back_at IS NULL;

-- `setup` is a digest of all that must be the same for a cycle to resume.
CREATE TABLE cycles (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    setup TEXT NOT NULL,
    state TEXT NOT NULL,
    spent TEXT NOT NULL,
    facts TEXT NOT NULL
);
CREATE INDEX cycles_by_setup ON cycles (setup, position);

-- The finished attempts of open cycles.
CREATE TABLE cycle_attempts (
    cycle TEXT NOT NULL,
    name TEXT NOT NULL,
    facts TEXT NOT NULL,
    PRIMARY KEY (cycle, name)
) WITHOUT ROWID;

-- `uses` counts the cycles that have tested on a task.
CREATE TABLE tasks (digest TEXT PRIMARY KEY, part TEXT NOT NULL, uses INTEGER NOT NULL) WITHOUT ROWID;

CREATE TABLE experiences (
    id TEXT NOT NULL,
    project TEXT NOT NULL,
    harness TEXT NOT NULL,
    model TEXT NOT NULL,
    position INTEGER NOT NULL,
    confidence REAL NOT NULL,
    adoption TEXT NOT NULL,
    component TEXT NOT NULL,
    sealed BLOB NOT NULL,
    PRIMARY KEY (project, harness, model, id)
);
