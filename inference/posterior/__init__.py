"""The result of inference: draws, their diagnostics and their summary."""
