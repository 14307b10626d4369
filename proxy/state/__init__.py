"""Settings, the secret, opening the store, and the webhook."""
