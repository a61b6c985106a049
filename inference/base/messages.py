"""The code and the message template of every event. Control flow and tests read the code, never the message.

In a template, `{sites}` lists the event's sites, `{subject}` adds "is" or "are" to that list, `{line}` is the line of
its location, and other fields are its values.
"""

from enum import Enum, unique


@unique
class Code(Enum):
    # The treatment of a latent site.
    DRAWN_FORWARD = "{subject} drawn forward from the prior afterwards, since nothing observed depends on the value"
    GAUSSIAN_BLOCK = "{subject} integrated out in a Gaussian block of dimension {dimension}, and redrawn afterwards"
    GAUSSIAN_BLOCK_PREDICTED = "{subject} integrated out in a Gaussian block, and redrawn afterwards"
    CONJUGATE = "{subject} integrated out as a conjugate {family}, and redrawn afterwards"
    SUMMED = "{subject} summed out by variable elimination, and redrawn afterwards"
    SUMMED_PREDICTED = "{subject} summed out by variable elimination, unless a table exceeds the size limit"
    SUMMED_TRUNCATED = "{subject} summed out over a support truncated to {width} values, and redrawn afterwards"
    NOT_COLLAPSED = "{subject} not collapsed: {cause}"
    NOT_SUMMED = "{subject} not summed out: {cause}"
    NO_REWRITE = "{subject} sampled: no rewrite integrates out the {family} prior (line {line})"
    ESCAPED = "{subject} not collapsed: line {line} passes the value to code that cannot be analysed, {construct}"
    SAMPLED = "{subject} sampled: {cause}"
    FILTER_MARGINALIZED = "{subject} integrated out in each particle, and redrawn afterwards"
    FILTER_ENUMERATED = "{subject} enumerated at each step of the filter, and drawn by weight"
    FILTER_STATIC = "{subject} sampled as a static parameter"
    FILTER_STATE = "{subject} sampled from the prior in each particle"
    MORE_DECISIONS = "`plan.why(name)` gives the reasons for {count} more sites"

    # The plan.
    SUFFICIENT_STATISTICS = "{subject} scored from sufficient statistics: {row_count} rows instead of {original_count}"
    COLLAPSE_DISABLED = "collapse=False"
    EXACT_PLAN_UNUSED = "the model has an exact plan, but the options request a sampler"
    EXACT = "no latent remains to sample, so the draws are exact and independent"
    DENSITY = "the remaining log density has continuous dimension {dimension}"
    METHOD_REQUESTED = "method={method!r} was requested"
    NUTS_OPTIONS = "sampler: NUTS, since `warmup` or `target_accept` is set"
    NUTS_DIMENSION = "sampler: NUTS (dimension {dimension} > {limit})"
    NUTS_DISCRETE = "sampler: NUTS, alternating with Metropolis updates (discrete dimension {dimension})"
    INDEPENDENCE = "sampler: independence Metropolis-Hastings (dimension {dimension} ≤ {limit}); fallback: NUTS"
    SAMPLER_PREDICTED = "sampler: independence Metropolis-Hastings up to dimension {limit}, otherwise NUTS"
    COMPILABLE = "nothing in the source prevents compilation"
    BACKEND_NUMPY = "backend: NumPy (estimated cost {cost:.0f} ≤ compilation threshold {limit})"
    BACKEND_NATIVE = "backend: native code (estimated cost {cost:.0f} > compilation threshold {limit})"
    BACKEND_SEQUENTIAL = "backend: native code, since a loop is sequential"
    NONCENTERED = "{subject} non-centred"
    NOT_COMPILED = "the model does not compile: on line {line}, {cause}"
    TRACE_MH = "sampler: Metropolis-Hastings over traces, which runs any model"
    STEERED = "sampler: SMC, since the steps of `steer` cannot be replayed"
    STATE_CHAIN = "{subject} a chain of states, which a particle filter updates jointly"

    # What a run did.
    MODES_FOUND = "the mode search found {mode_count} modes from {start_count} starting points"
    PROPOSAL_STATISTICS = "proposal relative ESS: {relative_ess:.0%}; proposal count: {proposal_count}"
    CENTERING_ADAPTED = "warm-up selected centring weights: {weights}"
    NUTS_STATISTICS = "NUTS metric: {metric}; step size: {step_size:.2g}; gradient evaluations: {gradient_count}"
    TEMPERING_STATISTICS = "each chain is a run of {particle_count} particles through {stage_count} temperatures"
    COORDINATE_SWEEPS = "each particle made up to {sweep_count} sweeps of coordinate jumps"
    THINNING = "thinning interval: {interval}"
    FILTER_COMPILED = "the model compiles to a filter with state dimension {dimension}"
    FILTER_NOT_COMPILED = "the filter does not compile: on line {line}, {cause}"
    FILTER_SIZE = "particles per filter: {particle_count}"
    INTERPRETED_PARTICLES = "each particle is an interpreted run of the model"
    NO_STATIC_PARAMETERS = "the model has no static parameter, so SMC² is a single filter"
    NESTED_FILTERS = "each parameter particle has a filter of {particle_count} particles, and moves after resampling"
    EXACT_LIKELIHOOD = "each parameter particle has an exact likelihood, and moves after resampling"
    REJUVENATED = "{subject} moved by MCMC at {barrier_count} of the barriers"
    REPLAY_SERIALIZED = "a replay differed from its record, so the steps run serially"
    REPLAY_SEEDED = "the generators that the model uses outside its sites are seeded at each barrier"
    REPLAY_RESTARTED = "the runs share an object, so each is replayed from its start at each barrier"
    RUNS_POOLED = "{run_count} independent runs are pooled, weighted by their evidence"

    # Retries and fallbacks. `cause` is the event that led to them.
    RETRY = "retry with {change}, since {cause}"
    METHOD_FALLBACK = "fallback to method={method!r}, since {cause}"
    NONCENTERED_BLOCKS = "fallback to non-centred Gaussian blocks, since {cause}"
    TRUNCATION_REJECTED = "the support is not truncated to {width} values, since {cause}"
    REWRITES_DISABLED = "fallback to the model without rewrites, since {cause}"
    COMPILATION_DISABLED = "fallback to interpreted execution, since {cause}"

    # Problems: each makes `infer` warn.
    TOO_FEW_DRAWS = "{draw_count} draws per chain are too few to check convergence"
    CONSTANT_DRAWS = "the draws are constant or not finite for {components}"
    HIGH_R_HAT = "the chains disagree: R-hat is above {limit:.3g} for {components}"
    LOW_BULK_ESS = "the bulk ESS is below {limit:.0f} for {components}"
    LOW_TAIL_ESS = "the tail ESS is below {limit:.0f} for {components}"
    DIVERGENCES = "{count} of the transitions diverged, mostly at unusual values of {sites}"
    PROBE_DIVERGENCES = "{count} transitions of NUTS from the particles diverged, so they may miss a narrow region"
    IMPROPER = "the density is not integrable in a tail of {sites}, so the posterior is improper"
    FLOAT_RANGE = "the posterior of {sites} has mass nearer to a bound than floating point can represent"
    SATURATED = (
        "a probability of {sites} rounds to 0 or 1 beside the draws, which truncates the posterior; pass `logits=`, or "
        "compute its logarithm directly"
    )
    PRECISION_LOSS = "{sites} depends on more digits of the latents than floating point holds"
    MODE_SEARCH_INCOMPLETE = "the mode search reached its limit with {mode_count} modes, and was still finding more"
    TOO_MANY_MODES = "the mode search found {mode_count} modes, more than `chains`={chain_count}"
    MISSED_MODE = "no chain stayed near a mode that the search found at other values of {sites}"
    MISSED_MASS = (
        "{fraction:.1%} of the draws lie in a region of {sites} that holds an estimated {mass:.1%} of the mass"
    )
    UNCROSSED_THRESHOLD = "no draw of {sites} crosses a threshold beyond which the log density is {gain:.1f} higher"
    MISSED_CHAIN = "a chain of an earlier attempt stayed at values of {sites} that these draws do not cover"
    NO_SMOOTH_MODE = "the density has no smooth mode"
    LOW_PROPOSAL_ESS = "the proposal's relative ESS is {relative_ess:.0%}, below {limit:.0%}"
    HEAVY_TAIL = "the posterior has a heavier tail than the proposal"
    DOMINANT_WEIGHT = "one proposal has {fraction:.1%} of the importance weight"
    HIGH_PARETO_K = "the importance weights have a heavy tail (Pareto k = {k:.2f} > {limit})"
    FEW_DISTINCT_PARTICLES = "only {distinct_count} of {particle_count} particles are distinct"
    NOT_STATIONARY = "the log density of the particles still drifts after {sweep_count} sweeps of coordinate jumps"
    LOW_WEIGHT_ESS = "the weights leave {ess:.1f} effective particles of {particle_count} for {sites}"
    LOW_STAGE_ESS = "the weights at {stage} left {ess:.1f} effective particles of {particle_count}; raise `particles`"
    MOVES_HIDE_COLLAPSE = (
        "the weights at {stage} left {ess:.1f} effective particles of {particle_count} for {sites}; raise `particles`, "
        "or use method='tempered'"
    )
    PATH_DEGENERACY = (
        "path degeneracy in {sites}: ancestor ESS {ess:.1f} < {limit:.3g}; the final states and the evidence are "
        "unaffected"
    )
    EVIDENCE_SPREAD = "the log evidence of the {run_count} runs has standard deviation {spread:.2g}; raise `particles`"
    STUCK_MOVES = "the MCMC moves hardly change {sites}, so few distinct values remain"
    PARTICLES_MISSED_MASS = "the particles missed a region of {sites} that has much of the mass"
    NOISY_LIKELIHOOD = "the log likelihood of {sites} has variance {variance:.1f} with {particle_count} particles"
    TOO_FEW_PARTICLES = "MCMC moves of {sites} need {limit} particles, got {particle_count}"
    GIBBS_MIXING = "where the path determines {sites} closely, method='pmmh' mixes better"

    # Read from a saved posterior, which stores messages.
    SAVED = "{message}"
    SAVED_DECISION = "{sites} {predicate}"
