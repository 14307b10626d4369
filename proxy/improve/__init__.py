"""The improvement cycle: Propose, Probe, Compose.

`cycle` and `probe` import SciPy, so `serve` and `status` import neither until a cycle starts.
"""
