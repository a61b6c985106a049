"""The data of each workload, prepared once for all backends and outside the timed part."""

import json
import zipfile
from dataclasses import dataclass

import numpy as np


@dataclass
class Workload:
    data: dict  # the arguments of every model; indices count from 0
    sizes: dict  # what Stan and JAGS need besides
    parameters: dict  # every continuous latent, in its natural form: {name: shape}


def build_reader(directory, report_error):
    """Reads a data set by its name from anywhere under `directory`, zipped as in posteriordb or not."""

    def read(name):
        paths = [
            path
            for ending in ("json.zip", "json")
            for path in (directory.rglob(f"{name}.{ending}") if directory else ())
        ]
        if not paths and name == "nile":  # the one that posteriordb lacks
            from statsmodels.datasets import nile

            return {"y": nile.load().data["volume"]}
        if not paths:
            report_error(f"--posteriordb must name a directory that holds {name}.json.zip")
        path = zipfile.Path(paths[0], f"{name}.json") if paths[0].suffix == ".zip" else paths[0]
        return {key: np.array(x) if isinstance(x, list) else x for key, x in json.loads(path.read_text()).items()}

    return read


def build_scalar_shapes(*names):
    return dict.fromkeys(names, ())


def build_primer():
    """Not timed: each backend runs it once beforehand, to warm the caches of its installation."""
    return Workload({"y": np.linspace(-1, 1, 10)}, {"N": 10}, build_scalar_shapes("mu", "sigma"))


def load_schools(read):
    d = read("eight_schools")
    data = {"y": d["y"].astype(float), "sigma": d["sigma"].astype(float)}
    return Workload(data, {"J": d["J"]}, build_scalar_shapes("mu", "tau") | {"theta": (d["J"],)})


def prepare_radon_data(d):
    return {"J": d["J"], "county": d["county_idx"] - 1, "x": d["floor_measure"].astype(float), "y": d["log_radon"]}


def load_radon(read):
    d = read("radon_mn")
    parameters = build_scalar_shapes("mu_alpha", "sigma_alpha", "beta", "sigma_y") | {"alpha": (d["J"],)}
    return Workload(prepare_radon_data(d), {"N": d["N"]}, parameters)


def load_radon_slopes(read):
    d = read("radon_all")
    parameters = build_scalar_shapes("mu_alpha", "sigma_alpha", "mu_beta", "sigma_beta", "sigma_y")
    return Workload(prepare_radon_data(d), {"N": d["N"]}, parameters | {"alpha": (d["J"],), "beta": (d["J"],)})


def build_regression_workload(X, y, *others):
    N, K = X.shape
    return Workload({"X": X, "y": y}, {"N": N, "K": K}, build_scalar_shapes("alpha", *others) | {"beta": (K,)})


def load_diamonds(read):
    d = read("diamonds")
    X = d["X"][:, 1:]  # the first column is the intercept's
    return build_regression_workload(X - X.mean(0), d["Y"], "sigma")


def load_wells(read):
    d = read("wells_data")
    X = np.column_stack([d["dist"] / 100, d["arsenic"], d["educ"] / 4, d["assoc"]])
    return build_regression_workload(X - X.mean(0), d["switched"])


def load_mixture(read):
    d = read("low_dim_gauss_mix")
    return Workload({"y": d["y"]}, {"N": d["N"]}, {"mu": (2,), "sigma": (2,), "theta": ()})


def load_hmm(read):
    d = read("hmm_example")
    return Workload({"y": d["y"]}, {"T": d["N"]}, {"mu": (2,), "transition": (2, 2)})


def load_garch(read):
    d = read("garch")
    return Workload(
        {"y": d["y"], "sigma1": d["sigma1"]}, {"T": d["T"]}, build_scalar_shapes("mu", "alpha0", "alpha1", "beta1")
    )


def load_nile(read):
    y = np.array(read("nile")["y"], dtype=float)
    return Workload({"y": y}, {"T": len(y)}, build_scalar_shapes("sigma_level", "sigma_y") | {"level": y.shape})


def load_lsat(read):
    d = read("lsat_data")  # answer patterns, and their cumulative counts
    y = np.repeat(d["response"], np.diff(d["culm"], prepend=0), axis=0)
    return Workload({"y": y}, {"N": d["N"], "K": d["T"]}, {"alpha": (d["T"],), "beta": (), "theta": (d["N"],)})


def simulate_logistic_large(_):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 20))
    logits = -0.5 + X @ rng.normal(0, 0.5, size=20)
    return build_regression_workload(X, (rng.logistic(size=len(X)) < logits).astype(int))


CLASSIC = {
    "schools": load_schools,
    "radon": load_radon,
    "radon_slopes": load_radon_slopes,
    "diamonds": load_diamonds,
    "wells": load_wells,
    "mixture": load_mixture,
    "hmm": load_hmm,
    "garch": load_garch,
    "nile": load_nile,
    "lsat": load_lsat,
    "logistic_large": simulate_logistic_large,
}
