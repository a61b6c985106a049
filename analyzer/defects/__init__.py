"""The checks that prove an error. `lint` reports their defects, and `infer` rejects a model that has one."""

from ..model_ir import ModelIR
from .domain_violations import find_invalid_parameters, find_observations_outside_support
from .duplicate_addresses import find_duplicate_addresses
from .improper_posterior import find_improper_latents
from .runtime_errors import find_out_of_range_indices


def check_defects(walk: ModelIR) -> None:
    """Raise an `Error` for the first proven defect in `walk`.

    An operation that raises unconditionally ends a walk on concrete inputs. It is not reported here, because the first
    reference execution gives a more detailed error.
    """
    if any(construct.may_have_side_effects for construct in walk.unknown):  # It may catch the error or add sites.
        return
    for check in (
        find_out_of_range_indices,
        find_duplicate_addresses,
        find_invalid_parameters,
        find_observations_outside_support,
        find_improper_latents,
    ):
        for defect in check(walk):
            site_prefix = f"site `{defect.site.name}`: " if defect.site else ""
            raise defect.position.location.build_error(
                "; ".join(filter(None, (site_prefix + defect.message, defect.note, defect.help)))
            )
