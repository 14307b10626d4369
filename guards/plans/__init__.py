"""Plans: the prompt, extraction from replies, parsing and the substitution decision."""
