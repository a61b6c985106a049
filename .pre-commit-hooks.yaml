- id: sitegraph-lint
  name: sitegraph lint
  description: Finds defects in sitegraph, NumPyro, Pyro and PyMC models, without running them.
  entry: sitegraph lint --force-exclude
  language: python
  types_or: [python, jupyter]
  require_serial: true
