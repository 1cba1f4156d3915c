"""Builds the verifier that --acceptance and its related flags describe."""

from argparse import Namespace
from dataclasses import fields

from decode.verify.base import Verifier
from decode.verify.rejection import RejectionSampling
from decode.verify.relaxed import RelaxedAcceptance
from decode.verify.typical import TypicalAcceptance
from spec_common.errors import require

VERIFIERS = {"rejection": RejectionSampling, "typical": TypicalAcceptance, "relaxed": RelaxedAcceptance}
# This maps each verifier's settings to its value of --acceptance and to the setting's dataclass field.
VERIFIER_SETTINGS = {field.name: (name, field) for name, verifier in VERIFIERS.items() for field in fields(verifier)}


def chosen_verifier(args: Namespace) -> Verifier | None:
    """Returns the verifier, or None for the default one. A flag that belongs to another verifier is an error."""
    given = {setting: getattr(args, setting) for setting in VERIFIER_SETTINGS if getattr(args, setting) is not None}
    for setting in given:
        name, _ = VERIFIER_SETTINGS[setting]
        require(name == args.acceptance, f"{_flag(setting)} needs --acceptance {name}. Add that, or drop it.")
    if args.acceptance == "match":
        return None
    require(args.drafter, f"--acceptance {args.acceptance} needs a drafter. Add --drafter, or drop it.")
    return VERIFIERS[args.acceptance](**given)


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"
