"""Bayesian models in plain Python, read from their source and inferred automatically."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import dist as dist
    from . import tables as tables
    from .analyzer.affine_forms import affine as affine
    from .analyzer.affine_forms import linear as linear
    from .analyzer.analysis import analyze as analyze
    from .analyzer.analysis import facts as facts
    from .analyzer.analysis import graph_of as graph_of
    from .analyzer.analysis import instance as instance
    from .analyzer.analysis import specialize as specialize
    from .analyzer.graph import Site as Site
    from .analyzer.graph import SiteGraph as SiteGraph
    from .analyzer.walker.purity import pure as pure
    from .inference.infer import infer as infer
    from .inference.planning.plan import Plan as Plan
    from .inference.planning.planner import plan as plan
    from .inference.posterior.elpd import compare as compare
    from .inference.posterior.posterior import Posterior as Posterior
    from .inference.posterior.posterior import load as load
    from .inference.posterior.predictive import simulate as simulate
    from .inference.posterior.trajectories import draws as draws
    from .inference.posterior.trajectories import trajectories as trajectories
    from .inference.posterior.trajectories import trajectory as trajectory
    from .inference.workflows.calibration.calibrate import calibrate as calibrate
    from .inference.workflows.fitting.maximize import maximize_evidence as maximize_evidence
    from .inference.workflows.infer_many import infer_many as infer_many
    from .report.explain import explain as explain
    from .runtime.errors import Error as Error
    from .runtime.errors import InferenceError as InferenceError
    from .runtime.errors import InferenceWarning as InferenceWarning
    from .runtime.execution import log_density as log_density
    from .runtime.model import Program as Program
    from .runtime.model import model as model
    from .runtime.sites import deterministic as deterministic
    from .runtime.sites import factor as factor
    from .runtime.sites import observe as observe
    from .runtime.sites import sample as sample
    from .runtime.steering import steer as steer
    from .runtime.steering import world as world

# Each name is imported on first use, so that a command imports only the stages that it runs.
_NAMES_BY_MODULE = {
    ".runtime.errors": ("Error", "InferenceError", "InferenceWarning"),
    ".runtime.model": ("Program", "model"),
    ".runtime.sites": ("deterministic", "factor", "observe", "sample"),
    ".runtime.steering": ("steer", "world"),
    ".inference.posterior.trajectories": ("draws", "trajectories", "trajectory"),
    ".runtime.execution": ("log_density",),
    ".analyzer.analysis": ("analyze", "facts", "graph_of", "instance", "specialize"),
    ".analyzer.graph": ("Site", "SiteGraph"),
    ".analyzer.affine_forms": ("affine", "linear"),
    ".analyzer.walker.purity": ("pure",),
    ".inference.planning.plan": ("Plan",),
    ".inference.planning.planner": ("plan",),
    ".inference.infer": ("infer",),
    ".inference.workflows.infer_many": ("infer_many",),
    ".inference.workflows.fitting.maximize": ("maximize_evidence",),
    ".inference.workflows.calibration.calibrate": ("calibrate",),
    ".inference.posterior.posterior": ("Posterior", "load"),
    ".inference.posterior.predictive": ("simulate",),
    ".inference.posterior.elpd": ("compare",),
    ".report.explain": ("explain",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:
    __all__ = ["dist", "tables", *_MODULE_BY_NAME]

    def __getattr__(name: str) -> Any:
        if name in ("dist", "tables"):
            return importlib.import_module(f".{name}", __name__)
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_MODULE_BY_NAME[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
