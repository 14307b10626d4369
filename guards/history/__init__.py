"""The dialect-independent model of a conversation: entries, exchanges, call ids and tools."""
