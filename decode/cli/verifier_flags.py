"""The command line's choice of an acceptance rule."""

from argparse import Namespace
from dataclasses import fields

from decode.verify.base import Verifier
from decode.verify.rejection import RejectionSampling
from decode.verify.relaxed import RelaxedAcceptance
from decode.verify.typical import TypicalAcceptance
from spec_common.errors import require

RULES = {"rejection": RejectionSampling, "typical": TypicalAcceptance, "relaxed": RelaxedAcceptance}
SETTINGS = {field.name: (name, field) for name, verifier in RULES.items() for field in fields(verifier)}


def chosen_verifier(args: Namespace) -> Verifier | None:
    given = {setting: getattr(args, setting) for setting in SETTINGS if getattr(args, setting) is not None}
    for setting in given:
        name, _ = SETTINGS[setting]
        require(name == args.acceptance, f"{_flag(setting)} needs --acceptance {name}. Add that, or drop it.")
    if args.acceptance == "match":
        return None
    require(args.drafter, f"--acceptance {args.acceptance} judges drafts. Add --drafter, or drop it.")
    return RULES[args.acceptance](**given)


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"
