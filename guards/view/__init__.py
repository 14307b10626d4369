"""The provider's view of a conversation: the pin, and one module per transform."""
