"""The reports that `status`, `show`, `audit` and `verify` print."""
