"""Describes the public surface as short lines of text, each of which states one fact that a program may rely on.

A release's `surface.json` holds its lines, and every later version must produce all of them.
"""

import argparse
import dataclasses
import inspect
import io
import json
from contextlib import redirect_stdout, suppress
from importlib.resources import files
from typing import Literal, get_args, get_origin, get_type_hints

from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import decode
import trainer
from tests.compat import internals, releases

# These classes also have internal members, so their documented ones are listed here.
DOCUMENTED_MEMBERS = {
    "LLM": "tokenizer generate generate_async shutdown __enter__ __exit__",
    "RequestOutput": "request_id prompt prompt_token_ids outputs finished error avg_decoded_tokens_per_iter "
    "result aresult abort __await__ __iter__ __aiter__",
    "CompletionOutput": "length",
    "Logprob": "logprob rank",
    "ScheduledRequest": "get_tokens py_draft_tokens request_id py_request_id py_batch_idx py_orig_prompt_len "
    "py_max_new_tokens",
}
# Callers receive these, and never construct them.
NOT_CONSTRUCTED = ("RequestOutput", "InputError")

CHAT_ROUTE = "/v1/chat/completions"
COMPLETION_ROUTE = "/v1/completions"
USER_MESSAGE = {"role": "user", "content": "Hi"}
SMALLEST_REQUESTS = {
    CHAT_ROUTE: {"messages": [USER_MESSAGE], "max_tokens": 2, "seed": 0},
    COMPLETION_ROUTE: {"prompt": "Hi", "max_tokens": 2, "seed": 0},
}
COMMON_FIELDS = [
    {"model": releases.TARGET},
    {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1},
    {"top_k": -1, "n": 2},
    {"stop": "end"},
    {"stop": ["end"], "stop_token_ids": [5], "include_stop_str_in_output": True},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {"5": 1}},
    {"min_tokens": 1, "ignore_eos": True, "skip_special_tokens": False},
    {"return_token_ids": True, "draft_tokens": [5]},
    {"user": "a", "safety_identifier": "a", "prompt_cache_key": "a"},
    {"stream": True, "return_token_ids": True, "stream_options": {"include_usage": True, "include_obfuscation": False}},
]
ROUTE_FIELDS = {
    CHAT_ROUTE: [
        {"max_completion_tokens": 2},
        {"logprobs": True, "top_logprobs": 20},
        {"logprobs": True, "top_logprobs": 1, "stream": True},
        {"messages": [{"role": "system", "content": "Hi"}, USER_MESSAGE]},
        {"messages": [{"role": "developer", "content": "Hi"}, USER_MESSAGE]},
        {"messages": [{"role": "user", "name": "a", "content": [{"type": "text", "text": "Hi"}]}]},
        {"messages": [USER_MESSAGE, {"role": "assistant", "content": "Hi", "tool_calls": []}, USER_MESSAGE]},
        {"messages": [USER_MESSAGE, {"role": "assistant", "content": "Hi", "annotations": []}, USER_MESSAGE]},
        {"tools": [], "tool_choice": "none", "functions": [], "function_call": "none", "parallel_tool_calls": False},
        {"tool_choice": "auto", "function_call": "auto", "parallel_tool_calls": True},
        {"response_format": {"type": "text"}, "modalities": ["text"]},
        {"store": False, "metadata": {}, "service_tier": "auto"},
    ],
    COMPLETION_ROUTE: [
        {"prompt": [5, 6]},
        {"prompt": ["Hi", "Ho"]},
        {"prompt": [[5, 6], [7]]},
        {"logprobs": 20},
        {"logprobs": 1, "stream": True},
        {"echo": False, "best_of": 1, "suffix": ""},
    ],
}
# The keys under these are data, such as tokens and category names.
MAPPINGS_OF_DATA = ("top_logprobs", "speedup_by_category", "acceptance_by_context")
# Whether these lists have entries depends on timings.
TIMED_LISTS = ("findings",)


def collect(wandb_names):
    """Returns the lines of each section. Call it in a copy of a release's folder, after its runs have finished."""
    drafter = RecordingDrafter()
    configs = [
        decode.HeadDecodingConfig(speculative_model=releases.head_path("eagle3")),
        decode.UserProvidedDecodingConfig(max_draft_len=2, drafter=drafter),
    ]
    with releases.load_llm(configs) as llm:
        sections = {
            "python": [*python_names(), *python_members(llm, drafter)],
            "commands": list(commands()),
            "recipes": list(recipes()),
            **server(llm),
        }
    sections["training metrics"] = list(training_metrics(wandb_names))
    sections["command outputs"] = list(command_outputs())
    return {name: sorted(set(lines)) for name, lines in sections.items()}


def required_arguments():
    """Returns the arguments that each callable and each command cannot do without. These lists may only shrink."""
    required = {}
    for name, function in public_callables():
        parameters = named_parameters(function)
        required[name] = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    for name, parser in command_parsers():
        # A required flag may gain other spellings, so only its first one is listed.
        required[name] = [
            label
            for label, action in labelled_actions(parser)
            if action.required and label not in action.option_strings[1:]
        ]
    return required


def public_callables():
    for package in (decode, trainer):
        for name in package.__all__:
            if name not in NOT_CONSTRUCTED and callable(getattr(package, name)):
                yield f"{package.__name__}.{name}", getattr(package, name)
    for owner in ("LLM", "RequestOutput"):
        for name in DOCUMENTED_MEMBERS[owner].split():
            member = getattr(getattr(decode, owner), name, None)
            if callable(member) and not name.startswith("_"):
                yield f"decode.{owner}.{name}", member


def named_parameters(function):
    return [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def describe_default(value):
    """Describes a config object by its class alone, because its fields may grow."""
    if value is None or isinstance(value, bool | int | float | str | tuple | list):
        return repr(value)
    if repr(value) == "<factory>":
        return "a new value"
    return f"a {type(value).__name__}"


def python_names():
    for package in (decode, trainer):
        for name in package.__all__:
            yield f"{package.__name__}.{name}"
    if issubclass(decode.InputError, ValueError):
        yield "decode.InputError is a ValueError"
    for name, function in public_callables():
        for position, parameter in enumerate(named_parameters(function), start=1):
            if parameter.kind != parameter.POSITIONAL_ONLY:
                yield f"{name}({parameter.name})"
            if parameter.kind != parameter.KEYWORD_ONLY:
                yield f"{name}({parameter.name}) is argument {position}"
            if parameter.default is not parameter.empty:
                yield f"{name}({parameter.name}) defaults to {describe_default(parameter.default)}"
        if dataclasses.is_dataclass(function):
            for field in dataclasses.fields(function):
                if field.init:
                    yield f"{name}.{field.name}"


class RecordingDrafter:
    """Keeps the last request that the engine shows to a user's own drafter."""

    request = None

    def prepare_draft_tokens(self, scheduled_requests, resource_manager):
        self.request = scheduled_requests.generation_requests[0]


def python_members(llm, drafter):
    result = llm.generate("Hi", decode.SamplingParams(max_tokens=8, logprobs=1))
    completion = result.outputs[0]
    objects = {
        "LLM": llm,
        "RequestOutput": result,
        "CompletionOutput": completion,
        "Logprob": completion.logprobs[0][completion.token_ids[0]],
        "ScheduledRequest": drafter.request,
    }
    for owner, names in DOCUMENTED_MEMBERS.items():
        for name in names.split():
            if hasattr(objects[owner], name):
                yield f"{owner} has {name}"


def command_parsers():
    for program, parser in internals.parsers().items():
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for command, subparser in action.choices.items():
                    yield f"{program} {command}", subparser


def labelled_actions(parser):
    """Labels a flag with each of its spellings, and a positional argument with its position."""
    positionals = [action for action in parser._actions if not action.option_strings]
    for position, action in enumerate(positionals, start=1):
        yield f"argument {position}", action
    for action in parser._actions:
        for flag in action.option_strings:
            yield flag, action


def commands():
    for command, parser in command_parsers():
        for label, action in labelled_actions(parser):
            name = f"{command} {label}"
            if action.nargs != 0:
                yield f"{name} VALUE"
            if action.nargs in (0, "?", "*"):
                yield name
            if action.nargs in ("+", "*"):
                yield f"{name} takes several values"
            if isinstance(action, argparse._AppendAction):
                yield f"{name} may be repeated"
            for choice in action.choices or ():
                yield f"{name} {choice}"


def literal_choices(hint):
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for part in get_args(hint) for choice in literal_choices(part)]


def recipe_keys(config_class, prefix):
    hints = get_type_hints(config_class)
    for parameter in named_parameters(config_class):
        key = prefix + parameter.name
        hint = hints[parameter.name]
        yield key
        if dataclasses.is_dataclass(hint):
            if key != "head":
                yield from recipe_keys(hint, f"{key}.")
            continue
        if parameter.default not in (parameter.empty, ""):
            yield f"{key} defaults to {describe_default(parameter.default)}"
        for choice in literal_choices(hint):
            yield f"{key} may be {choice}"


def recipes():
    yield from recipe_keys(internals.recipe_class(), "")
    yield from recipe_keys(internals.mix_entry_class(), "data.mix[].")
    for kind, config_class in internals.head_config_classes().items():
        yield from recipe_keys(config_class, f"{kind}: head.")
    for folder, prefix in ((files("recipes"), ""), (files("recipes") / "base", "base/")):
        for path in folder.iterdir():
            if path.name.endswith(".yaml"):
                yield f"shipped: {prefix}{path.name}"


def json_keys(value, path):
    """Yields the path of every key in a JSON value. `[]` stands for a list's entries, and `*` for any key."""
    if isinstance(value, list) and not path.endswith(TIMED_LISTS):
        for entry in value:
            yield from json_keys(entry, f"{path}[]")
    if isinstance(value, dict):
        holds_data = path.removesuffix("[]").endswith(MAPPINGS_OF_DATA) and "token" not in value
        for key, entry in value.items():
            child = f"{path}.{'*' if holds_data else key}"
            yield child
            yield from json_keys(entry, child)


def response_keys(response, name):
    if not response.headers["content-type"].startswith("text/event-stream"):
        yield from json_keys(response.json(), f"{name}: ")
        return
    for line in response.text.splitlines():
        if line == "data: [DONE]":
            yield f"{name}, streamed: [DONE]"
        elif line.startswith("data: "):
            yield from json_keys(json.loads(line.removeprefix("data: ")), f"{name}, streamed: ")


def server(llm):
    """Sends requests to the app in this process, and describes what it accepts and what it answers."""
    routes = []
    fields = []
    responses = []
    with TestClient(internals.server_app(llm, releases.TARGET)) as client:
        routes.append(f"HEAD /health answers {client.head('/health').status_code}")
        for route in ("/health", "/v1/models", f"/v1/models/{releases.TARGET}", "/v1/models/unknown"):
            response = client.get(route)
            routes.append(f"GET {route} answers {response.status_code}")
            responses.extend(response_keys(response, route))

        for route, smallest in SMALLEST_REQUESTS.items():
            for extra in [*COMMON_FIELDS, *ROUTE_FIELDS[route]]:
                body = smallest | extra
                response = client.post(route, json=body)
                routes.append(f"POST {route} answers {response.status_code}")
                responses.extend(response_keys(response, route))
                if response.is_success:
                    fields.extend(f"{route}: {name} = {json.dumps(value)}" for name, value in body.items())

        # This reply is long enough to have accepted draft tokens, which the per-position counter needs.
        client.post(CHAT_ROUTE, json=SMALLEST_REQUESTS[CHAT_ROUTE] | {"max_tokens": 24, "temperature": 0})
        response = client.get("/metrics")
        routes.append(f"GET /metrics answers {response.status_code}")
    return {
        "routes": routes,
        "request fields": fields,
        "responses": responses,
        "prometheus": list(prometheus_names(response.text)),
    }


def prometheus_names(text):
    """Leaves out the series that the client library adds by itself."""
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("headstart_") and not sample.name.endswith("_created"):
                yield f"{sample.name} is in a {family.type}"
                for label in sample.labels:
                    yield f"{sample.name} has the label {label}"


def training_metrics(wandb_names):
    """Reads only what was sent to W&B, and the last step of metrics.jsonl: a stored run wrote the earlier ones."""
    for run in releases.RUNS:
        for name in wandb_names[run]:
            yield f"{run}, W&B: {name}"
        metrics = releases.read_metrics(run)
        last_step = metrics[-1][0]
        for step, values in metrics:
            if step == last_step:
                yield from (f"{run}, metrics.jsonl: {name}" for name in values)


def run_quietly(*arguments):
    """Runs a command, and returns what it printed."""
    with redirect_stdout(io.StringIO()) as printed:
        internals.run_command(*arguments)
    return printed.getvalue()


def command_outputs():
    head = "quickstart_run/head"
    model = ["--model", releases.TARGET, "--dtype", "float64"]
    questions = ["--questions", "quickstart_run/validation.jsonl", "--limit", 2, "--max-tokens", 6]

    outputs = ["--json", "bench.json", "--wandb", "project"]
    with releases.recording_wandb() as names:
        run_quietly("decode", "bench", *model, *questions, "--drafter", head, "--transformers", *outputs)
    yield from (f"bench --wandb: {name}" for name in names)
    yield from json_keys(releases.read_json("bench.json"), "bench --json: ")

    with suppress(SystemExit):  # The status is 1 when there is a finding, and a tiny model's head is often too slow.
        run_quietly("decode", "doctor", *model, *questions, "--drafter", head, "--json", "doctor.json")
    yield from json_keys(releases.read_json("doctor.json"), "doctor --json: ")

    for line in run_quietly("trainer", "data", "--recipe", "quickstart_run/recipe.yaml", "--json").splitlines():
        yield from json_keys(json.loads(line), "trainer data --json: ")

    yield from json_keys(releases.read_json("comparison_run/results.json"), "results.json: ")

    # Exporting makes this version write the configs. A resumed run keeps a stored head unless it improves on it.
    for kind in releases.HEAD_KINDS:
        folder = f"rewritten/{kind}"
        run_quietly("trainer", "export", releases.head_path(kind), "--to", folder, "--format", "headstart")
        config = releases.read_json(f"{folder}/config.json")
        yield from json_keys(config.pop("head"), f"config.json of {kind}: .head")
        # The stored recipe is a copy of the recipe keys, which have their own section.
        config["training"]["recipe"] = {}
        yield from json_keys(config, "config.json: ")

    run_quietly("trainer", "export", head, "--to", "rewritten/vllm", "--format", "vllm")
    notes = releases.read_json("rewritten/vllm/headstart.json")
    notes["training"]["recipe"] = {}
    yield from json_keys(notes, "headstart.json: ")
