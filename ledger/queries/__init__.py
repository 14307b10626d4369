"""Read models for the panel and the commands: functions of a session, whose cost does not grow with the ledger.

Results are JSON values. Those that include content must be serialized with `guards.exact_json`.
"""
