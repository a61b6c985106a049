"""From a walk to a plan: the joint density, what keeps it from compiling, the choice of method, and its reuse."""
