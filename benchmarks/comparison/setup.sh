#!/usr/bin/env bash
# Installs the peers into $PEERS: conda/ (CmdStan, JAGS, Python) and py/ (NumPyro, PyMC, nutpie, CmdStanPy, ArviZ).
# Needs uv and micromamba.
set -euo pipefail

mkdir -p "${PEERS:?set PEERS to the folder to create}"
PEERS=$(cd "$PEERS" && pwd)

[ -x "$PEERS/conda/bin/jags" ] ||
    micromamba create --yes --prefix "$PEERS/conda" --override-channels --channel conda-forge \
        'cmdstan>=2.39' 'jags>=4.3' 'python=3.12'

[ -x "$PEERS/py/bin/python" ] || uv venv --python "$PEERS/conda/bin/python" "$PEERS/py"
uv pip install --python "$PEERS/py/bin/python" --compile-bytecode \
    'numpyro>=0.22' 'pymc>=6.3' 'nutpie>=0.16' 'pymc-extras>=0.15' 'numba>=0.68' 'cmdstanpy>=2' 'arviz>=1.3' statsmodels
