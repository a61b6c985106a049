"""What the methods share: the context of a run, its checks, and the evidence of failed attempts."""
