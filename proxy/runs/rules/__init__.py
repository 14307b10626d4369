"""The pure rules of a run: its spec, states, budget, gate and three-way comparison."""
