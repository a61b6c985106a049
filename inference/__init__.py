"""From a site graph to a posterior: the plan, the compiler, the samplers and the answer."""
