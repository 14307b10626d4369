"""`foregone demo`: a small agent and a scripted model fix a real test, first direct and then through the proxy."""
