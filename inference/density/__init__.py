"""The compiled log density: its construction, evaluation and verification."""
