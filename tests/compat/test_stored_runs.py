"""A run that a release stopped resumes with the command that started it.

These tests fail when a change to a default or to a shipped recipe stops such a run from resuming.
"""

import pytest

import trainer
from tests.compat import releases

pytestmark = pytest.mark.parametrize("run", releases.RUNS)


def file_states(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder): (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def test_training_goes_on_from_the_checkpoint_to_the_end(run, recorded, resumed):
    """The losses match only if the weights, the optimizer's state and the place in the data are all restored."""
    record = recorded["runs"][run]
    losses = releases.losses_after(resumed.folder / run, record["stopped_step"])
    assert losses == pytest.approx(record["resumed_losses"], rel=0.005)

    steps = [step for step, _ in releases.read_metrics(resumed.folder / run)]
    assert steps == sorted(steps)
    assert (resumed.folder / run / "results.json").exists()


@pytest.mark.parametrize("part", ["data", "features"])
def test_shards_and_cached_hidden_states_are_not_generated_again(run, part, release, resumed):
    stored = file_states(release / run / part)
    assert stored
    assert file_states(resumed.folder / run / part) == stored


def test_the_same_prompts_are_held_out(run, release, resumed):
    def held_out(folder):
        return [row["turns"] for row in releases.read_json_lines(folder / run / "validation.jsonl")]

    assert held_out(resumed.folder) == held_out(release)


def test_the_stored_recipe_file_still_describes_the_run(run, release, resumed, monkeypatch):
    """`fit` refuses to resume, even a finished run, with a recipe that differs from the run's own."""
    monkeypatch.chdir(resumed.folder)
    head = trainer.fit(release / run / "recipe.yaml", run, resume=True)
    assert (head / "model.safetensors").exists()
