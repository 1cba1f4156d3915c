"""Saves a head together with its model card."""

import shutil
from pathlib import Path

from heads.formats.native import CARD, CONFIG, TUNING, WEIGHTS, SavedHead
from spec_common.atomic_io import atomic_dir, discard_pending
from trainer.reporting.model_card import model_card

OWN_FILES = (WEIGHTS, CONFIG, CARD, TUNING)


def save_with_card(saved: SavedHead, folder: Path) -> None:
    """Replaces the whole folder, so that a kill cannot leave one head's weights with another's config.

    Any other files that the user has put there are kept.
    """
    with atomic_dir(folder) as pending:
        if folder.exists():
            discard_pending(folder)
            shutil.copytree(
                folder,
                pending,
                symlinks=True,
                ignore=lambda parent, _: OWN_FILES if Path(parent) == folder else (),
                dirs_exist_ok=True,
            )
        saved.save(pending)
        (pending / CARD).write_text(model_card(saved), encoding="utf-8")
