"""Mean-field analysis of attention.

Names are imported on first use, so that the command line starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnfield.corpus import Corpus as Corpus
    from attnfield.field import Field as Field
    from attnfield.field import load as load
    from attnfield.field_header import info as info
    from attnfield.progress import show_progress as show_progress
    from attnfield.studies.analyze import analyze as analyze
    from attnfield.studies.deviation import deviation as deviation
    from attnfield.studies.error_budget import error_budget as error_budget
    from attnfield.studies.fit import fit as fit
    from attnfield.studies.function_vector import function_vector as function_vector
    from attnfield.studies.gallery import make_figures as make_figures
    from attnfield.studies.reliance import reliance as reliance
    from attnfield.studies.revisions import over_revisions as over_revisions
    from attnfield.studies.rollout import rollout as rollout
    from attnfield.studies.simulate import simulate as simulate
    from attnfield.studies.substitute import substitute as substitute
    from attnfield.studies.substitution_loss import head_sweep as head_sweep
    from attnfield.studies.substitution_loss import substitution_losses as substitution_losses
    from attnfield.studies.training import training as training
    from attnfield.theory.errors import AttnfieldError as AttnfieldError
    from attnfield.validation import validate as validate

_HOMES = {
    "AttnfieldError": "theory.errors",
    "Corpus": "corpus",
    "Field": "field",
    "analyze": "studies.analyze",
    "deviation": "studies.deviation",
    "error_budget": "studies.error_budget",
    "fit": "studies.fit",
    "function_vector": "studies.function_vector",
    "head_sweep": "studies.substitution_loss",
    "info": "field_header",
    "load": "field",
    "make_figures": "studies.gallery",
    "over_revisions": "studies.revisions",
    "reliance": "studies.reliance",
    "rollout": "studies.rollout",
    "show_progress": "progress",
    "simulate": "studies.simulate",
    "substitute": "studies.substitute",
    "substitution_losses": "studies.substitution_loss",
    "training": "studies.training",
    "validate": "validation",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'attnfield' has no attribute {name!r}")
    return getattr(import_module(f"attnfield.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
