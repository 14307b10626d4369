"""The rules that keep Foregone from costing more than going direct, and the sums that show whether it does."""
