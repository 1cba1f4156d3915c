"""Runs in vLLM's environment: decodes a job's prompts, and records vLLM's counters and every draft."""

import json
import os
import sys
from pathlib import Path

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1", VLLM_NO_USAGE_STATS="1")
os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")  # the first runner hands its drafts to the scheduler

from vllm import LLM, SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler


def main(job_file, result_file):
    job = json.loads(Path(job_file).read_text())
    drafts = []
    update = Scheduler.update_draft_token_ids

    def record_and_update(scheduler, new_drafts):
        for name, tokens in zip(new_drafts.req_ids, new_drafts.draft_token_ids, strict=True):
            request = scheduler.requests.get(name)
            if request and request.output_token_ids and not request.is_finished():
                drafts.append((list(request.all_token_ids), list(tokens)))
        return update(scheduler, new_drafts)

    Scheduler.update_draft_token_ids = record_and_update
    llm = LLM(**job["llm"], dtype="float32", max_model_len=1024, enforce_eager=True, disable_log_stats=False)
    prompts = [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=job["max_tokens"], temperature=0))
    counts = {
        metric.name.removeprefix("vllm:spec_decode_"): getattr(metric, "value", None) for metric in llm.get_metrics()
    }
    result = {
        "acceptance_length": 1 + counts["num_accepted_tokens"] / counts["num_drafts"],
        "replies": [list(output.outputs[0].token_ids) for output in outputs],
        "drafts": drafts,
    }
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
