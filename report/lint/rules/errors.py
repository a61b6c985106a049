"""The rules that prove an error. The analyzer implements their checks, because `infer` also runs them."""

from collections.abc import Iterable

from ....analyzer.defects import domain_violations, duplicate_addresses, improper_posterior, runtime_errors
from ....analyzer.defects.defect import Defect
from ....analyzer.model_ir import ModelIR
from .registry import register_rule


@register_rule("syntax-error", "error")
def check_syntax_error(walk: ModelIR) -> Iterable[Defect]:
    """A file or a notebook cell that cannot be read or parsed.

    The other files and cells are still checked. The parser is that of the Python interpreter that runs sitegraph, so
    its version must be at least the project's.

    ```py
    @model
    def weights(grams)  # flagged
        observe("grams", dist.Normal(800, 30), grams)
    ```

    ```py
    @model
    def weights(grams):
        observe("grams", dist.Normal(800, 30), grams)
    ```
    """
    return ()  # Invalid code cannot be walked; the runner reports it when it reads the file.


@register_rule("duplicate-address", "error")
def check_duplicate_address(walk: ModelIR) -> Iterable[Defect]:
    """An address that is reached twice in one execution, such as a constant name inside a loop.

    Two branches may share an address if they are mutually exclusive, or if their conditions are not known to hold
    together. A loop of unknown length is assumed to have more than one iteration.

    ```py
    @model
    def walk(y):
        level = 0.0
        for t in range(len(y)):
            level = sample("level", dist.Normal(level, 1))  # flagged
            observe(("y", t), dist.Normal(level, 1), y[t])
    ```

    ```py
    @model
    def walk(y):
        level = 0.0
        for t in range(len(y)):
            level = sample(("level", t), dist.Normal(level, 1))
            observe(("y", t), dist.Normal(level, 1), y[t])
    ```
    """
    return duplicate_addresses.find_duplicate_addresses(walk)


@register_rule("bad-distribution-call", "error")
def check_bad_distribution_call(walk: ModelIR) -> Iterable[Defect]:
    """A keyword or an argument count that the distribution does not accept, or both `probs` and `logits`.

    Each call is checked against the signature in the model's library.

    ```py
    with pm.Model():
        pm.Normal("loss", mu=0.03, scale=0.02)  # flagged
    ```

    ```py
    with pm.Model():
        pm.Normal("loss", mu=0.03, sigma=0.02)
    ```
    """
    return runtime_errors.find_invalid_calls(walk)


@register_rule("invalid-parameter", "error")
def check_invalid_parameter(walk: ModelIR) -> Iterable[Defect]:
    """A parameter that is provably outside its domain: a negative scale, swapped arguments, `low >= high`.

    ```py
    @model
    def germination(sprouted):
        viable = sample("viable", dist.Beta(6, 2))
        observe("sprouted", dist.Binomial(viable, 48), sprouted)  # flagged
    ```

    ```py
    @model
    def germination(sprouted):
        viable = sample("viable", dist.Beta(6, 2))
        observe("sprouted", dist.Binomial(48, viable), sprouted)
    ```
    """
    return domain_violations.find_invalid_parameters(walk)


@register_rule("observed-outside-support", "error")
def check_observed_outside_support(walk: ModelIR) -> Iterable[Defect]:
    """An observed value that is outside the distribution's support for all values of the latents.

    The rule requires the values, from the source or from `--data`. It does not flag missing or masked values.

    ```py
    @model
    def ratings():
        probs = sample("probs", dist.Dirichlet(np.ones(3)))
        observe("stars", dist.Categorical(probs), [1, 3, 2])  # flagged
    ```

    ```py
    @model
    def ratings():
        probs = sample("probs", dist.Dirichlet(np.ones(3)))
        observe("stars", dist.Categorical(probs), [0, 2, 1])
    ```
    """
    return domain_violations.find_observations_outside_support(walk)


@register_rule("shape-mismatch", "error")
def check_shape_mismatch(walk: ModelIR) -> Iterable[Defect]:
    """Shapes or plate sizes that cannot broadcast.

    The rule requires the sizes, from the source or from `--data`.

    ```py
    def waits():
        with numpyro.plate("weekdays", 7):
            numpyro.sample("mean", numpyro.distributions.Normal(np.full(5, 30.0), 5))  # flagged
    ```

    ```py
    def waits():
        with numpyro.plate("weekdays", 7):
            numpyro.sample("mean", numpyro.distributions.Normal(np.full(7, 30.0), 5))
    ```
    """
    return runtime_errors.find_shape_mismatches(walk)


@register_rule("index-out-of-range", "error")
def check_index_out_of_range(walk: ModelIR) -> Iterable[Defect]:
    """A known index outside an array's shape, such as group codes that start at 1.

    JAX does not raise an error for this: it clamps the index to the last element.

    ```py
    @model
    def orchards(kilos):
        mean_yield = sample("mean_yield", dist.Normal(60, 10), shape=2)
        observe("kilos", dist.Normal(mean_yield[np.array([1, 1, 2])], 5), kilos)  # flagged
    ```

    ```py
    @model
    def orchards(kilos):
        mean_yield = sample("mean_yield", dist.Normal(60, 10), shape=2)
        observe("kilos", dist.Normal(mean_yield[np.array([0, 0, 1])], 5), kilos)
    ```
    """
    return runtime_errors.find_out_of_range_indices(walk)


@register_rule("improper-posterior", "error")
def check_improper_posterior(walk: ModelIR) -> Iterable[Defect]:
    """A latent with a flat, unbounded prior that no observation or factor depends on.

    Its posterior cannot be normalised, so a sampler has no stationary distribution to converge to.

    ```py
    @model
    def parcels(tonnes):
        mean = sample("mean", dist.Normal(40, 10))
        uplift = sample("uplift", dist.Flat())  # flagged
        observe("tonnes", dist.Normal(mean, 5), tonnes)
        return mean + uplift
    ```

    ```py
    @model
    def parcels(tonnes):
        mean = sample("mean", dist.Normal(40, 10))
        uplift = sample("uplift", dist.Normal(5, 2))
        observe("tonnes", dist.Normal(mean, 5), tonnes)
        return mean + uplift
    ```
    """
    return improper_posterior.find_improper_latents(walk)
