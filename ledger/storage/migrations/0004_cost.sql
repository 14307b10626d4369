-- Totals for back-off and the holdout report. `ledger/storage/totals.py` defines each.

ALTER TABLE conversations ADD COLUMN long_write_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN tool_calls INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN tool_replies INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN planned_steps INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN renewal_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN step_renewal_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN shared_prefix_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN lost_cache_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN last_cache_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN steps_since_call INTEGER NOT NULL DEFAULT 0;
