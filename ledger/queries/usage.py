"""The usage totals that back-off and the holdout report read."""

from guards.cost.usage import COMPARED_MODES, ConversationUsage
from ledger.storage.store import Session

_CONVERSATIONS = "conversations WHERE attempt IS NULL AND harness = ? AND model = ? AND started_at >= ?"
_MODES = ", ".join(f"'{mode}'" for mode in COMPARED_MODES)
_USAGE_QUERY = (
    f"SELECT {', '.join(ConversationUsage._fields)} FROM {_CONVERSATIONS} AND mode IN ({_MODES})"
    " ORDER BY position DESC LIMIT ?"
)


def list_conversation_usage(
    session: Session, harness: str, model: str, limit: int, since: str = ""
) -> list[ConversationUsage]:
    """Return the usage of up to `limit` conversations in `COMPARED_MODES`, newest first, excluding attempts."""
    return list(map(ConversationUsage._make, session.execute(_USAGE_QUERY, [harness, model, since, limit])))


def count_ineligible_conversations(session: Session, harness: str, model: str, since: str) -> int:
    """Count the conversations that `list_conversation_usage` omits because of their mode."""
    query = f"SELECT count(*) FROM {_CONVERSATIONS} AND mode NOT IN ({_MODES})"
    return int(session.execute(query, [harness, model, since])[0][0])


def list_harness_models(session: Session, mode: str, limit: int) -> list[tuple[str, str]]:
    """Return the (harness, model) pairs that have calls in `mode`, by descending call count."""
    query = "SELECT harness, model FROM tallies WHERE name = ? ORDER BY total DESC, harness, model LIMIT ?"
    return [(harness, model) for harness, model in session.execute(query, [f"mode/{mode}", limit])]
