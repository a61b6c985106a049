"""Random models against reference execution. Set SITEGRAPH_SEEDS=first:stop to run other seeds."""

import os
import zlib

import numpy as np
import pytest

import sitegraph as sg
from sitegraph.inference.density.draw_reconstruction import DrawReconstructor
from sitegraph.inference.density.native_target import NativeTarget
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool
from sitegraph.runtime.execution import ExecutionHandler, SubstituteHandler
from sitegraph.runtime.sites import format_address, get_site_name

from ..inference.accuracy import assert_marginalization_identity
from .random_models import generate_source, hidden

SEEDS = range(*map(int, os.environ.get("SITEGRAPH_SEEDS", "0:25").split(":")))
INPUTS = {"y": np.array([0.3, -1.1, 0.8, -0.2]), "g": np.array([2, 0, 2, 1]), "hidden": hidden}


class AddressSeededHandler(ExecutionHandler):
    """The value of each latent depends only on its address, so perturbing one leaves the others unchanged."""

    def __init__(self, program, salt, perturbed_address=None):
        super().__init__(program)
        self.salt = salt
        self.perturbed_address = perturbed_address

    def choose_value(self, visit, distribution, batch):
        address = format_address(visit.address)
        rng = np.random.default_rng(
            [zlib.crc32(repr(address).encode()), self.salt, visit.address == self.perturbed_address]
        )
        value = rng.normal(size=batch)
        return np.abs(value) if visit.address == "b" else value


def get_site_inputs(visit):
    values = [] if visit.kind == "latent" else [visit.value]
    return [*values, *(visit.dist.arguments.values() if visit.dist else ())]


def find_dependences(program):
    """Yield (site, "reads" or "control", latent) for each effect of perturbing one latent."""
    for salt in range(3):
        baseline = AddressSeededHandler(program, salt).execute_program().entries
        for latent in [address for address, visit in baseline.items() if visit.kind == "latent"]:
            perturbed = AddressSeededHandler(program, salt, latent).execute_program().entries
            yield from ((address, "control", latent) for address in baseline.keys() ^ perturbed.keys())
            for address in baseline.keys() & perturbed.keys():
                if not all(
                    map(
                        np.array_equal,
                        get_site_inputs(baseline[address]),
                        get_site_inputs(perturbed[address]),
                        strict=False,
                    )
                ):
                    yield address, "reads", latent


@pytest.mark.parametrize(("seed", "opaque"), [*((n, False) for n in SEEDS), *((n, True) for n in SEEDS[::2])])
def test_graph_includes_every_observed_dependence(seed, opaque, module_from):
    text = generate_source(seed, opaque=opaque)
    program = module_from(text).generated(**INPUTS)
    observed_dependences = set(find_dependences(program))
    assert observed_dependences
    for graph in (sg.analyze(text), sg.analyze(program.model), sg.specialize(program, 0), sg.instance(program)):
        for address, relation, latent in observed_dependences:
            sites = graph.sites.by_name.get(address) or graph.sites.by_name[get_site_name(address)]
            related_keys = {key for site in sites for key in getattr(site, relation)}
            assert latent in related_keys or get_site_name(latent) in related_keys, (
                f"{address} {relation} {latent} in\n{text}"
            )


def assert_matches_reference(program, density, target):
    reconstructor, rng = DrawReconstructor(density), np.random.default_rng(0)
    points, direction = rng.normal(size=(2, 4, density.size))
    with ThreadPool() as workers:
        values, gradients = target.compute_gradients(points, workers)

        def compute_reference_density(point):
            trace = SubstituteHandler(
                program, recorded := reconstructor.reconstruct_values(point, workers)
            ).execute_program()
            assert recorded.keys() == {
                address for address, visit in trace.entries.items() if visit.kind in ("latent", "deterministic")
            }
            for address, value in recorded.items():
                np.testing.assert_allclose(value, trace.entries[address].value, rtol=1e-9, atol=1e-12)
            return trace.log_density() + reconstructor.compute_log_jacobian(point)

        np.testing.assert_allclose(values, [compute_reference_density(point) for point in points], rtol=1e-10)
        np.testing.assert_allclose(target.compute_log_densities(points, workers), values, rtol=1e-12)
        finite_differences = [
            (compute_reference_density(point + 1e-7 * step) - compute_reference_density(point - 1e-7 * step)) / 2e-7
            for point, step in zip(points, direction, strict=True)
        ]
        np.testing.assert_allclose((gradients * direction).sum(axis=1), finite_differences, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_evaluator_and_native_code_match_reference_execution(seed, module_from):
    text = generate_source(seed)
    program = module_from(text).generated(**INPUTS)
    plan = sg.plan(program, collapse=False)
    assert plan.density is not None, f"{plan.obstacle}\n{text}"
    assert_marginalization_identity(program)
    assert_matches_reference(program, plan.density, NumpyTarget(plan.density))
    if seed % 3 == 0:  # compiling is the slow part
        assert_matches_reference(program, plan.density, NativeTarget(plan.density))
