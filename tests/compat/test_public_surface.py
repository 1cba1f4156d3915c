"""Everything that a release made public is still there. The surface may only grow."""

from contextlib import chdir

from tests.compat import releases, surface


def test_nothing_public_has_been_removed_or_changed(release, resumed):
    with chdir(resumed.folder):
        today = surface.collect(resumed.wandb_names)
    missing = [
        f"{section}: {line}"
        for section, lines in releases.read_json(release / "surface.json").items()
        for line in lines
        if line not in today[section]
    ]
    assert not missing, f"These held in {release.name} and no longer do:\n" + "\n".join(missing)


def test_no_call_or_command_needs_more_arguments_than_it_did(release):
    today = surface.required_arguments()
    for name, required in releases.read_json(release / "required_arguments.json").items():
        assert set(today[name]) <= set(required), f"{name} has a new required argument."
