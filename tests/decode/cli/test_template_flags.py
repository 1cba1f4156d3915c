"""Checks the flags that give templates, and the variables that a chat format gives its template."""

import pytest

from decode import SamplingParams
from decode.cli.main import main
from decode.model.tokenizer import ChatFormat
from spec_common.errors import InputError
from tests.support import tiny

HI = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{{ messages[0].content }}|{{ mood }}|{{ enable_thinking }}"


def test_later_variables_override_earlier_ones_and_leave_the_first_format_alone():
    plain = ChatFormat("tiny", tiny.tokenizer(TEMPLATE))
    calm = plain.with_template_kwargs({"mood": "calm", "enable_thinking": True})
    assert calm.with_template_kwargs({"enable_thinking": False}).text(HI) == "Hi|calm|False"
    assert (plain.text(HI), calm.text(HI)) == ("Hi||", "Hi|calm|True")


def test_an_unread_variable_is_accepted_only_if_it_is_false():
    chat = ChatFormat("tiny", tiny.tokenizer(TEMPLATE))
    assert chat.with_template_kwargs({"thinking": False}).text(HI) == "Hi||"
    with pytest.raises(InputError, match="'thinking', which the chat template of tiny does not read"):
        chat.with_template_kwargs({"thinking": True})


def test_generate_renders_its_prompt_with_both_flags(llama, llama_folder, tmp_path, capsys):
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    (expected,) = tiny.decode(llama, None, [llama.source.chat.encode("Hi|calm|")], SamplingParams(20))
    flags = ["--chat-template", str(tmp_path / "own.jinja"), "--chat-template-kwargs", '{"mood": "calm"}']
    main(["generate", "--model", str(llama_folder), "--dtype", "float64", "--max-tokens", "20", *flags, "Hi"])
    assert capsys.readouterr().out == expected.text + "\n"


@pytest.mark.parametrize(
    ("template", "kwargs", "message"),
    [
        (None, "{}", "cannot be read"),
        ("", "{}", "never reads `messages`"),
        ("{% for message in messages %}", "{}", "Unexpected end of template"),
        (TEMPLATE, "mood=calm", "Give a JSON object"),
        (TEMPLATE, "[]", "Give a JSON object"),
        (TEMPLATE, '{"chat_template": "x"}', "cannot set chat_template"),
        (TEMPLATE, '{"messages": []}', "cannot set messages"),
    ],
)
@pytest.mark.parametrize("command", [["generate", "Hi"], ["serve", "--port", "0"]], ids=["generate", "serve"])
def test_a_bad_flag_is_refused_before_the_weights_load(
    command, template, kwargs, message, llama_folder, tmp_path, no_weights
):
    if template is not None:
        (tmp_path / "own.jinja").write_text(template)
    flags = ["--chat-template", str(tmp_path / "own.jinja"), "--chat-template-kwargs", kwargs]
    with pytest.raises(InputError, match=message):
        main([*command, "--model", str(llama_folder), *flags])


def test_a_response_template_that_cannot_be_used_is_refused_before_the_model_is_read(tmp_path):
    (tmp_path / "own.json").write_text('{"start_anchor": "a", "fields": {"thinking": {"open": "(", "close": ")"}}}')
    with pytest.raises(InputError, match=r"own\.json has no field named content"):
        main(["serve", "--model", "./no/such/folder", "--port", "0", "--response-template", str(tmp_path / "own.json")])
